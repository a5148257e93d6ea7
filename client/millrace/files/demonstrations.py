"""The conversations that a warm-up or a supervised job imitates."""

from msgspec.structs import replace

from millrace.files.chat_rows import is_imitated
from millrace.files.columns import find_column
from millrace.files.prompts import Example, build_conversation
from millrace.files.rows import read_some_rows
from millrace_schemas.errors import BadInput
from millrace_schemas.job_spec import EnvironmentSpec
from millrace_schemas.messages import Task
from millrace_services.templates import fill


def read_demonstrations(location: str, environment: EnvironmentSpec) -> list[Task]:
    demonstrations = [build_conversation(row, environment) for row in read_some_rows(location)]
    for each in demonstrations:
        if not any(map(is_imitated, each.messages)):
            raise BadInput(f"{each.origin}: every reply has weight 0; give one weight 1, or remove the row")
    return demonstrations


def from_answer(example: Example, is_agent: bool, supervised: bool) -> Task | None:
    """A training row with its answer. A bare answer would teach an agent to skip its tools."""
    task, conversation = example
    if conversation:
        usable = (supervised or not is_agent) and any(map(is_imitated, conversation))
        return replace(task, messages=conversation) if usable else None
    if is_agent or (column := find_column("reference", task.fields)) is None:
        return None
    answer = fill("{{answer}}", {"answer": task.fields[column]})
    if not answer.strip():
        return None
    return replace(task, messages=[*task.messages, {"role": "assistant", "content": answer}])


def ways_to_add(environment: EnvironmentSpec) -> str:
    table = "[environments.data]" if environment.name else "[data]"
    reference = "" if environment.is_agent else ' or reference = "{{column}}"'
    return f'set demonstrations = "chats.jsonl"{reference} under {table}, or add a [teacher]'
