"""`init`: a first job, either the example or one for the user's MCP servers."""

import shlex
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from millrace.cli.jobs.example import write_example
from millrace.cli.shared.connection import connect
from millrace.cli.shared.output import result, say
from millrace_schemas.errors import BadInput
from millrace_services.http.endpoint_keys import key_in

if TYPE_CHECKING:
    from millrace_services.sampling.endpoint_sampler import EndpointSampler

DEFAULT_BASE_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"  # smaller ones seldom call a tool untaught


def init(
    folder: Annotated[Path, typer.Argument(help="Where to write it.")] = Path(),
    mcp: Annotated[
        list[str] | None,
        typer.Option(metavar="SERVER", help="A command line, a URL or an mcpServers JSON file. Repeatable."),
    ] = None,
    header: Annotated[
        list[str] | None, typer.Option(help="For the URL: 'Authorization: Bearer ${TOKEN}'. Repeatable.")
    ] = None,
    tasks: Annotated[int | None, typer.Option(min=2, max=10_000, help="How many to write (40).")] = None,
    base_model: Annotated[str | None, typer.Option(help="The model that the job trains.")] = None,
    model: Annotated[str | None, typer.Option(help="The model that writes the tasks.")] = None,
    base_url: Annotated[str | None, typer.Option(help="Its endpoint, unless Millrace serves it.")] = None,
    api_key_env: Annotated[str | None, typer.Option(help="The variable with that endpoint's key.")] = None,
) -> None:
    """Write an example job that trains as it stands; with --mcp, a job and tasks for your own tools."""
    if not mcp:
        if any((header, tasks, base_model, model, base_url, api_key_env)):
            raise BadInput("these options are for a job with tools; add --mcp SERVER, or leave them out")
        job_file = str(write_example(folder))
        result({"job_file": job_file}, f"Wrote {job_file}\n\nNext\n  millrace train {shlex.quote(job_file)}")
        return

    from millrace.mcp_job.generate import generate_job
    from millrace.mcp_job.servers import parse_servers

    servers, writer = parse_servers(mcp, header or []), _task_writer(model, base_url, api_key_env)
    job = generate_job(folder, servers, base_model or DEFAULT_BASE_MODEL, tasks, writer, say)
    steps = [
        "read tasks.jsonl: training will call your tools for real to do what it asks",
        *(f"export {name}=...  # kept out of the job file" for name in job.variables_to_set),
        f"millrace train {shlex.quote(job.job_file)}",
    ]
    result(asdict(job), "\n  ".join([f"Wrote {job.job_file} and {job.tasks} tasks\n\nNext", *steps]))


def _task_writer(
    model: str | None, base_url: str | None, api_key_env: str | None
) -> AbstractContextManager["EndpointSampler"]:
    from millrace_schemas.config.rewards import DEFAULT_JUDGE
    from millrace_services.http.hosted_models import HostedModel
    from millrace_services.sampling.endpoint_sampler import EndpointSampler

    @contextmanager
    def served(model: str) -> Iterator[EndpointSampler]:
        say(f"Writing tasks with {model}")
        with connect() as gateway:
            yield EndpointSampler(HostedModel.at_gateway(model, gateway.url, gateway.api_key), timeout=3600)

    if base_url is None:
        if api_key_env:
            raise BadInput("--api-key-env needs --base-url")
        return served(model or DEFAULT_JUDGE)
    if not model or not base_url.startswith(("http://", "https://")):
        raise BadInput("--base-url must start with http:// or https://, and needs --model: its name there")
    key = key_in(api_key_env) if api_key_env else None
    return nullcontext(EndpointSampler(HostedModel(model, base_url, key)))
