"""The commands for streams and dead letters."""

import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import click
import msgspec

from headrace.cli.output import print_fields, print_table
from headrace.cli.remote import remote
from headrace.language import UsageError

if TYPE_CHECKING:
    from headrace.client import Client
    from headrace.schemas.streams import StreamList
    from headrace_services.ingest.stream_writer import Receipt

commands = click.Group()
_IN_UTF_8 = "; charset=utf-8"
"""Says that a body has been converted from any encoding that its stream declares."""


def _request_bodies(path: str, declaration: object) -> Iterator[tuple[bytes, str]]:
    """Split a file into request bodies, and yield each with its media type.

    The server parses the records, by what it knows of the stream.
    """
    from headrace_engine.rows import tables
    from headrace_services.formats.byte_source import ByteSource
    from headrace_services.formats.declared import Declared
    from headrace_services.formats.reading import reader_for
    from headrace_services.formats.records import InputError
    from headrace_services.formats.sections import CsvRecords
    from headrace_services.ingest import bodies

    try:
        source = ByteSource(path)
        reader = reader_for(source, msgspec.convert(declaration, Declared))
        for content, *_ in reader.chunks(0):
            if isinstance(content, CsvRecords):
                for header, _, records in content.sections:
                    yield header.text.encode() + records, bodies.CSV + _IN_UTF_8
            elif isinstance(content, bytes | bytearray):
                yield bytes(content), bodies.LINES + _IN_UTF_8
            else:
                yield tables.pack(content), bodies.ARROW_TYPES[0]
    except InputError as error:
        raise UsageError(f"cannot read {path}: {error}") from None


@commands.command()
@click.argument("stream")
@click.argument("file", default="-")
@click.option("--end", is_flag=True, help="End the stream afterwards.")
@remote(print_fields)
async def publish(client: Client, stream: str, file: str, end: bool) -> Receipt:
    """Publish a file's events, or those on standard input."""
    total: Receipt = {"accepted": 0, "rejected": 0}
    declaration = await client.request("GET", "streams", stream, "declaration")
    for body, media_type in _request_bodies(file, declaration):
        receipt: Receipt = await client.request(
            "POST", "streams", stream, "events", body=body, media_type=media_type
        )
        total["accepted"] += receipt["accepted"]
        total["rejected"] += receipt["rejected"]
    if end:
        await client.end(stream)
    return total


@commands.command()
@click.argument("stream")
@click.option("--from", "start", type=click.IntRange(0), default=0, help="The offset to begin at.")
@click.option("--follow", "-f", is_flag=True, help="Go on until the stream ends.")
@remote(print)
async def tail(client: Client, stream: str, start: int, follow: bool) -> None:
    """Print a stream's events as JSON Lines."""
    query: dict[str, Any] = {"from": start, "follow": follow or None}
    async with client.open("GET", "streams", stream, "events", **query) as response:
        async for part in response.content.iter_any():
            sys.stdout.buffer.write(part)
            sys.stdout.buffer.flush()


def _print_letters_or_counts(response: Any) -> None:
    if isinstance(response, list):
        print_table(response, "id", "stream", "activity", "reason", "record")
    else:
        print_fields(response)


@commands.command("dead-letters")
@click.argument("action", type=click.Choice(["list", "replay", "discard"]), default="list")
@click.option("--run", help="Only this run's dead letters.")
@click.option("--stream", help="Only this stream's dead letters.")
@click.option("--id", "ids", multiple=True, help="Only the dead letter with this id.")
@remote(_print_letters_or_counts)
async def dead_letters(
    client: Client, action: str, run: str | None, stream: str | None, ids: tuple[str, ...]
) -> Any:
    """List, replay or discard dead letters."""
    if action == "list":
        return [
            letter
            async for letter in client.dead_letters(run, stream)
            if not ids or letter["id"] in ids
        ]
    if action == "replay":
        return await client.request(
            "POST", "dead-letters", "replay", run=run, stream=stream, id=ids
        )
    return await client.request("DELETE", "dead-letters", run=run, stream=stream, id=ids)


def _print_streams(response: StreamList) -> None:
    print_table(response["streams"], "name", "events", "ended")
    bindings = response["ties"]
    if bindings:
        click.echo()
        print_table(bindings, "stream", "way", "connector", "target", "state", "behind", "reason")
    gaps = [gap for binding in bindings for gap in binding.get("gaps", ())]
    if gaps:
        click.echo()
        print_table(gaps, "alert", "time", "message")
        click.echo("A gap is listed until `headrace alerts resolve ALERT`.")
    holds = response.get("holds")  # A server of release 0.1.0 does not say.
    if holds:
        click.echo()
        print_table(holds, "stream", "run", "document", "state", "events", "bytes")
        click.echo("These runs keep events past their retention. Resume them, or cancel them.")


@commands.command("streams")
@remote(_print_streams)
async def list_streams(client: Client) -> StreamList:
    """List the streams, their sources and sinks, and what holds retention back."""
    response: StreamList = await client.request("GET", "streams")
    return response


@commands.command()
@click.argument("stream")
@remote(print_fields)
async def untie(client: Client, stream: str) -> None:
    """Stop a stream's source and sink, until a document declares them again."""
    await client.request("DELETE", "streams", stream, "ties")
