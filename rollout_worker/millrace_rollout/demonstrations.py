"""Trajectories to imitate, in the policy's own tokens: from a written conversation, or a teacher."""

from dataclasses import dataclass

from msgspec.structs import replace

from millrace_schemas.config.job import TeacherSpec
from millrace_schemas.config.section import thinking_of
from millrace_schemas.errors import BadInput
from millrace_schemas.messages.groups import UNENDED, Message, Task, Tool, Trajectory
from millrace_schemas.messages.replies import Prompt, Reply, Sampler


def is_written(task: Task) -> bool:
    return bool(task.messages) and task.messages[-1]["role"] == "assistant"


async def transcribe(task: Task, tools: list[Tool], student: Sampler) -> tuple[Task, Trajectory]:
    """Splits the conversation into a task and a trajectory, with a turn for each reply that has weight."""
    messages = task.messages
    places = [place for place, each in enumerate(messages) if place and each["role"] == "assistant"]
    trajectory = Trajectory(messages=messages[places[0] :] if places else [])
    thinking = task.form.thinking if task.form else "auto"
    for place in places:
        if messages[place].get("weight") != 0:
            [reply] = await student.reply(
                Prompt(messages=messages[:place], tools=tools, given=messages[place], thinking=thinking)
            )
            trajectory.turns += [reply.turn] if reply.turn else []
    if not trajectory.turns:
        trajectory.error = f"{task.origin}: the demonstration has no reply to imitate"
    return replace(task, messages=messages[: len(messages) - len(trajectory.messages)]), trajectory


async def transcribe_preferences(task: Task, student: Sampler) -> list[Trajectory]:
    """A trajectory for each of the task's preferences, in their order."""
    if not task.preferences:
        raise BadInput("the task has no chosen or rejected reply")
    asked, trajectories = (
        [each | {"weight": 0} if each["role"] == "assistant" else each for each in task.messages],
        [],
    )
    for messages, sign in task.preferences:
        _, trajectory = await transcribe(replace(task, messages=asked + messages), task.tools, student)
        if messages[-1].get(UNENDED) and trajectory.turns:
            trajectory.turns[-1].sampled_ids.pop()
        trajectory.messages, trajectory.reasons = (
            messages,
            {"preference": "chosen" if sign > 0 else "rejected"},
        )
        trajectories.append(trajectory)
    return trajectories


@dataclass
class Taught:
    """A sampler whose words are the teacher's, and whose tokens are the student's."""

    teacher: Sampler
    student: Sampler
    spec: TeacherSpec

    async def reply(self, prompt: Prompt) -> list[Reply]:
        limit, thinking = self.spec.max_tokens, thinking_of(self.spec.reasoning_effort)
        replies = await self.teacher.reply(
            replace(prompt, max_tokens=limit, room_to_think=False, thinking=thinking, template_options={})
        )
        for reply in replies:
            reply.turn = None
            if reply.finish != "stop":  # imitating it would teach the model to break off
                reply.error = "the teacher's reply was cut off"
                if reply.finish == "length":
                    reply.error += f"; raise max_tokens ({limit}) under [teacher]"
            elif _only_reasons(reply.message):
                reply.error = "the teacher's reply has reasoning and no answer"
            else:
                [encoded] = await self.student.reply(replace(prompt, given=reply.message))
                reply.turn = encoded.turn
        return replies


def _only_reasons(reply: Message) -> bool:
    return "reasoning_content" in reply and not (reply.get("content") or reply.get("tool_calls"))
