"""The commands that query streams, views, tables and cubes."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
import msgspec

from headrace.cli.output import print_table
from headrace.cli.remote import remote
from headrace.language import UsageError

if TYPE_CHECKING:
    from headrace.client import Client
    from headrace.schemas.streams import QueryResult

commands = click.Group()
_FORMATS = ("csv", "json", "jsonl", "parquet")


def _print_result(result: QueryResult) -> None:
    for name in result.get("absent_columns", ()):
        click.echo(f"headrace: no event has had a column {name!r}, so it is NULL", err=True)
    columns = result["columns"]
    print_table([dict(zip(columns, row, strict=True)) for row in result["rows"]], *columns)


_format_option = click.option(
    "--format",
    "format_name",
    type=click.Choice(["table", *_FORMATS]),
    help="By default, a table, or the format that the ending of --output names.",
)
_output_option = click.option(
    "--output", "-o", type=click.Path(dir_okay=False, path_type=Path), help="Write to this file."
)


async def _send_query(
    client: Client, request: object, *path: str, format_name: str | None, output: Path | None
) -> QueryResult | None:
    """Return a result that is to be shown as a table. Stream any other to `output` or to stdout."""
    if not format_name:
        format_name = output.suffix.lower()[1:] if output else "table"
    if output and format_name not in _FORMATS:
        raise UsageError(
            f"end the file's name in, or give as --format, one of {', '.join(_FORMATS)}"
        )
    is_table = format_name == "table"
    body = msgspec.json.encode(request)
    async with client.open(
        "POST", *path, body=body, format=None if is_table else format_name
    ) as response:
        if is_table:
            decoder = msgspec.json.Decoder(float_hook=msgspec.Raw)  # A decimal keeps its digits.
            result: QueryResult = decoder.decode(await response.read())
            return result
        if output:
            from headrace.cli.downloads import save

            await save(response.content.iter_any(), output)
        else:
            async for part in response.content.iter_any():
                sys.stdout.buffer.write(part)
    return None


@commands.command()
@click.argument("sql")
@_format_option
@_output_option
@remote(_print_result)
async def query(client: Client, sql: str, **destination: Any) -> QueryResult | None:
    """Run one SELECT over streams, views and tables. If SQL is -, it is read from standard input."""
    if sql == "-":
        sql = sys.stdin.read()
    return await _send_query(client, {"sql": sql}, "query", **destination)


@commands.command()
@click.argument("name")
@click.argument("levels", nargs=-1)
@click.option("--where", help="A condition on the levels' values, or on the events.")
@click.option("--pivot", metavar="LEVEL", help="Make a column of each of this level's values.")
@_format_option
@_output_option
@remote(_print_result)
async def cube(
    client: Client,
    name: str,
    levels: tuple[str, ...],
    where: str | None,
    pivot: str | None,
    **destination: Any,
) -> QueryResult | None:
    """Show a cube's cells at some levels."""
    return await _send_query(
        client,
        {"by": levels, "where": where, "pivot": pivot},
        "cubes",
        name,
        "query",
        **destination,
    )
