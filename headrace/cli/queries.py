"""The commands that ask the warehouse."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
import msgspec

from headrace.cli.output import print_table
from headrace.cli.remote import remote
from headrace.language import UsageError

if TYPE_CHECKING:
    from headrace.client import Client

commands = click.Group()
_FORMATS = ("csv", "json", "jsonl", "parquet")


def _show(answer: dict[str, Any]) -> None:
    for name in answer.get("absent_columns", ()):
        click.echo(f"headrace: no event has had a column {name!r}, so it is NULL", err=True)
    print_table(
        [dict(zip(answer["columns"], row, strict=True)) for row in answer["rows"]],
        *answer["columns"],
    )


def _answering(action: Callable[..., Any]) -> Callable[..., Any]:
    form = click.option(
        "--format",
        "form",
        type=click.Choice(["table", *_FORMATS]),
        help="A table, or as the file's name says.",
    )
    output = click.option(
        "--output",
        "-o",
        type=click.Path(dir_okay=False, path_type=Path),
        help="Write to this file.",
    )
    return form(output(remote(_show)(action)))


async def _ask(
    client: "Client", question: object, *path: str, form: str | None, output: Path | None
) -> Any:
    form = form or (output.suffix.lower()[1:] if output else "table")
    if output and form not in _FORMATS:
        raise UsageError(
            f"end the file's name in, or give as --format, one of {', '.join(_FORMATS)}"
        )
    body = msgspec.json.encode(question)
    async with client.open(
        "POST", *path, body=body, format=None if form == "table" else form
    ) as response:
        if form == "table":  # A decimal keeps all its digits.
            return msgspec.json.Decoder(float_hook=msgspec.Raw).decode(await response.read())
        if output is None:
            async for part in response.content.iter_any():
                sys.stdout.buffer.write(part)
            return None
        from headrace.downloads import save

        await save(response.content.iter_any(), output)
    return None


@commands.command()
@click.argument("sql")
@_answering
async def query(client: "Client", sql: str, **how: Any) -> Any:
    """Run one SELECT over streams, views and tables. With -, it is read from standard input."""
    return await _ask(client, {"sql": sys.stdin.read() if sql == "-" else sql}, "query", **how)


@commands.command()
@click.argument("name")
@click.argument("levels", nargs=-1)
@click.option("--where", help="Only these levels' values, or events.")
@click.option("--pivot", metavar="LEVEL", help="Make columns of its values.")
@_answering
async def cube(
    client: "Client",
    name: str,
    levels: tuple[str, ...],
    where: str | None,
    pivot: str | None,
    **how: Any,
) -> Any:
    """Show a cube's cells at some levels."""
    return await _ask(
        client, {"by": levels, "where": where, "pivot": pivot}, "cubes", name, "query", **how
    )
