import re
from pathlib import Path

import pytest
import typer.main

from millrace.cli.app import app
from millrace.cli.job_files import load_checked
from millrace.files.job_file import load_job
from millrace.files.tasks import load_tasks
from millrace_rollout.agent import Agent
from millrace_services.settings import Settings
from tests.rollout_worker.agents import Scripted, own_rewards, plan

ROOT = Path(__file__).parent.parent
COMMANDS = (ROOT / "docs/commands.md").read_text()


def command_names(group, prefix=""):
    for name, command in group.commands.items():
        yield from command_names(command, f"{name} ") if hasattr(command, "commands") else [prefix + name]


def test_every_command_is_documented():
    assert [name for name in command_names(typer.main.get_command(app)) if f"`{name}" not in COMMANDS] == []


def test_settings_table_matches_the_settings():
    assert set(re.findall(r"^\| `MILLRACE_(\w+)`", COMMANDS, re.M)) == set(
        map(str.upper, Settings.__struct_fields__)
    )


def test_links_between_pages_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("examples/**/*.md")]:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.S)


def test_the_job_in_the_readme_checks_out_as_typed(tmp_path):
    (tmp_path / "job.toml").write_text(blocks("README.md", "toml")[0])
    (tmp_path / "reward.py").write_text(blocks("README.md", "python")[0])
    (tmp_path / "train.csv").write_text("text,desk\n" + "".join(f"question {n},card\n" for n in range(30)))
    _, tasks = load_checked(tmp_path / "job.toml")
    assert tasks.train[0].messages[1]["content"].startswith("Text: question")


@pytest.mark.parametrize(("number", "file"), [(0, "env.py"), (1, "agent.py")])
async def test_the_agents_in_the_manual_run_as_typed(tmp_path, number, file):
    table = next(each for each in blocks("docs/agents.md", "toml") if file in each)
    (tmp_path / "job.toml").write_text(f'name = "m"\nbase_model = "a/b"\ndata.train = "rows.csv"\n{table}')
    (tmp_path / file).write_text(blocks("docs/agents.md", "python")[number])
    (tmp_path / "rows.csv").write_text("prompt,secret,answer\na,7,7\nb,7,7\n")
    spec = load_job(tmp_path / "job.toml")
    agent = Agent(spec.mix[0])
    attempts = await agent.attempts(load_tasks(spec).train[0], Scripted("7"), plan())
    await agent.close()
    assert own_rewards(attempts) == [1]
