"""`millrace keys`."""

from typing import Annotated

import typer

from millrace.cli.connection import connect, route
from millrace.cli.output import result, say, table

app = typer.Typer(help="List, create and revoke API keys.")


@app.callback(invoke_without_command=True)
def list_keys(context: typer.Context) -> None:
    if context.invoked_subcommand is None:
        with connect() as gateway:
            keys = gateway.get(route("keys"))["data"]
            result(keys, table(("ID", "NAME"), [(key["id"], key["name"]) for key in keys]))


@app.command()
def create(name: Annotated[str, typer.Argument(help="Who or what will use it.")]) -> None:
    """Make a key. It is shown only this once."""
    with connect() as gateway:
        key = gateway.post(route("keys"), {"name": name})
        say(f"Made {key['id']}. Keep the key now: only its digest is stored.")
        result(key, key["key"])


@app.command()
def revoke(id: Annotated[str, typer.Argument(help="As `millrace keys` lists it.")]) -> None:
    """Stop a key from working."""
    with connect() as gateway:
        result(gateway.request("DELETE", route("keys", id)).json(), f"Revoked {id}")
