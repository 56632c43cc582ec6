"""The commands that start a server, and that control who may use it."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click
import msgspec

from headrace.cli import start_up
from headrace.cli.options import config_option, memory_option, tls_cert_option, tls_key_option
from headrace.cli.output import print_fields, print_table
from headrace.cli.remote import remote
from headrace.cli.store import data_option, database_of, segments_option, store_option
from headrace_dscl.declare import SPAN

if TYPE_CHECKING:
    from headrace.client import Client
    from headrace.schemas.server import NewToken, SignInLink, TokenList

commands = click.Group()


@commands.command()
@data_option
@click.option("--host", default="127.0.0.1", show_default=True)
@click.option("--port", type=click.IntRange(0, 65535), default=7411, show_default=True)
@config_option
@tls_cert_option
@tls_key_option
@click.option(
    "--retain-runs",
    metavar="DURATION",
    type=SPAN.parse,
    default="30d",
    show_default=True,
    help="How long a run is kept after it has ended.",
)
@click.option(
    "--reserve",
    metavar="MIB",
    type=click.IntRange(0),
    default=256,
    show_default=True,
    help="Disk space that publishing leaves free.",
)
@memory_option
@store_option
@segments_option
@click.option(
    "--url", help="Where the store's other nodes reach this node, if not where it listens."
)
def serve(
    data: Path,
    host: str,
    port: int,
    config: Path | None,
    tls_cert: Path | None,
    tls_key: Path | None,
    retain_runs: float,
    reserve: int,
    memory: int | None,
    store: str | None,
    segments: str | None,
    url: str | None,
) -> None:
    """Serve the HTTP API, and keep runs going."""
    start_up.import_structlog()
    from headrace import daemon
    from headrace.api import serve as server
    from headrace.config import chosen
    from headrace.node.node import Settings

    settings = Settings(chosen(config), retain_runs, reserve * 2**20, memory and memory * 2**20)
    address = server.ListenAddress(host, port, daemon.tls_context(tls_cert, tls_key))
    database = database_of(store, segments, data)
    if not database:
        sys.exit(server.serve(data, address, settings))
    from headrace.cluster.election import join

    sys.exit(server.as_process(join(database, data, address, url, settings)))


def _print_link(link: dict[str, str]) -> None:
    click.echo(link["url"])


@commands.command()
@click.option("--read-only", is_flag=True, help="The session can look, and change nothing.")
@remote(_print_link)
async def console(client: Client, read_only: bool) -> dict[str, str]:
    """Print a link that signs in to the console once, within an hour."""
    body = msgspec.json.encode({"read_only": read_only})
    link: SignInLink = await client.request("POST", "links", body=body)
    return {"url": client.url + link["path"]}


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
async def create(client: Client, name: str, scopes: tuple[str, ...]) -> NewToken:
    """Make a token. It is shown only this once."""
    body = msgspec.json.encode({"name": name, "scopes": scopes})
    created: NewToken = await client.request("POST", "tokens", body=body)
    return created


def _print_tokens(response: TokenList) -> None:
    print_table(response["tokens"], "id", "name", "scopes")


@token.command("list")
@remote(_print_tokens)
async def list_tokens(client: Client) -> TokenList:
    """List the tokens."""
    response: TokenList = await client.request("GET", "tokens")
    return response


@token.command()
@click.argument("token_id", metavar="ID")
@remote(print_fields)
async def revoke(client: Client, token_id: str) -> None:
    """Revoke a token."""
    await client.request("DELETE", "tokens", token_id)
