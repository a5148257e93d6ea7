import re
from pathlib import Path

import typer.main

from millrace.cli.app import app
from millrace_services.settings import Settings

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
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
