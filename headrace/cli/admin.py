"""The commands for tokens and backups."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
import msgspec

from headrace.cli.output import print_fields, print_table
from headrace.cli.remote import remote

if TYPE_CHECKING:
    from headrace.client import Client

commands = click.Group()


def _print_link(link: dict[str, str]) -> None:
    click.echo(link["url"])


def _print_tokens(response: Any) -> None:
    print_table(response["tokens"], "id", "name", "scopes")


@commands.command()
@click.option("--read-only", is_flag=True, help="It can look, and change nothing.")
@remote(_print_link)
async def console(client: "Client", read_only: bool) -> Any:
    """Print a link that signs in to the console once, within an hour."""
    made = await client.request("POST", "links", body=msgspec.json.encode({"read_only": read_only}))
    return {"url": client.url + made["path"]}


@commands.group()
def token() -> None:
    """Make, list and revoke tokens."""


@token.command()
@click.argument("name", default="")
@click.option(
    "--scope",
    "scopes",
    multiple=True,
    required=True,
    help="read, publish, register, signal, operate or admin.",
)
@remote(print_fields)
async def create(client: "Client", name: str, scopes: tuple[str, ...]) -> Any:
    """Make a token. It is shown this once."""
    return await client.request(
        "POST", "tokens", body=msgspec.json.encode({"name": name, "scopes": scopes})
    )


@token.command("list")
@remote(_print_tokens)
async def list_tokens(client: "Client") -> Any:
    """List the tokens."""
    return await client.request("GET", "tokens")


@token.command()
@click.argument("name", metavar="ID")
@remote(print_fields)
async def revoke(client: "Client", name: str) -> Any:
    """Revoke a token."""
    return await client.request("DELETE", "tokens", name)


@commands.command()
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
@remote(print_fields)
async def backup(client: "Client", file: Path) -> Any:
    """Copy the whole store to a file, while the server runs."""
    from headrace.downloads import save

    async with client.open("GET", "backup") as response:
        await save(response.content.iter_any(), file, mode=0o600)
    return {"file": str(file), "bytes": file.stat().st_size}
