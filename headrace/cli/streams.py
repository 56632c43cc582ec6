"""The commands for streams and dead letters."""

import sys
from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import click
import msgspec

from headrace.cli.output import print_fields, print_table
from headrace.cli.remote import remote
from headrace.language import UsageError

if TYPE_CHECKING:
    from headrace.client import Client

commands = click.Group()


def _bodies(path: str, declaration: object) -> Iterator[tuple[bytes, str]]:
    """A file as requests. The server reads the records, by what it knows of the stream."""
    from headrace_engine.rows import jsonrows
    from headrace_services.formats.byte_source import ByteSource
    from headrace_services.formats.declared import Declared
    from headrace_services.formats.delimited import Csv
    from headrace_services.formats.reading import reader_for
    from headrace_services.formats.records import InputError
    from headrace_services.ingest import stream_writer

    try:
        reader = reader_for(feed := ByteSource(path), msgspec.convert(declaration, Declared))
        for content, _ in reader.chunks(0):
            if isinstance(reader, Csv):
                yield feed.head[: reader.layout.start] + content, stream_writer.CSV
            else:
                yield (
                    bytes(content)
                    if isinstance(content, bytes | bytearray)
                    else jsonrows.json_lines(content),
                    stream_writer.LINES,
                )
    except InputError as error:
        raise UsageError(f"cannot read {path}: {error}") from None


@commands.command()
@click.argument("stream")
@click.argument("file", default="-")
@click.option("--end", is_flag=True, help="End the stream afterwards.")
@remote(print_fields)
async def publish(client: "Client", stream: str, file: str, end: bool) -> Any:
    """Publish a file's events, or those on standard input."""
    total = Counter({"accepted": 0, "rejected": 0})
    declaration = await client.request("GET", "streams", stream, "declaration")
    for body, media_type in _bodies(file, declaration):
        total.update(
            await client.request(
                "POST", "streams", stream, "events", body=body, media_type=media_type
            )
        )
    if end:
        await client.end(stream)
    return dict(total)


@commands.command()
@click.argument("stream")
@click.option("--from", "start", type=click.IntRange(0), default=0, help="The offset to begin at.")
@click.option("--follow", "-f", is_flag=True, help="Go on until the stream ends.")
@remote(print)
async def tail(client: "Client", stream: str, start: int, follow: bool) -> None:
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
@click.option("--run", help="Only this run's.")
@click.option("--stream", help="Only this stream's.")
@click.option("--id", "ids", multiple=True, help="Only this one.")
@remote(_print_letters_or_counts)
async def dead_letters(
    client: "Client", action: str, run: str | None, stream: str | None, ids: tuple[str, ...]
) -> Any:
    """List, replay or discard dead letters."""
    if action == "list":
        return [
            letter
            async for letter in client.dead_letters(run, stream)
            if not ids or letter["id"] in ids
        ]
    where = ("POST", "dead-letters", "replay") if action == "replay" else ("DELETE", "dead-letters")
    return await client.request(*where, run=run, stream=stream, id=ids)


def _streams(answer: dict[str, Any]) -> None:
    print_table(answer["streams"], "name", "events", "ended")
    if answer["ties"]:
        click.echo()
        print_table(
            answer["ties"], "stream", "way", "connector", "target", "state", "behind", "reason"
        )
    gaps = [gap for tie in answer["ties"] for gap in tie.get("gaps", ())]
    if gaps:
        click.echo()
        print_table(gaps, "alert", "time", "message")
        click.echo("A gap is listed until `headrace alerts resolve ALERT`.")


@commands.command()
@remote(_streams)
async def streams(client: "Client") -> Any:
    """List the streams, and how their sources and sinks are doing."""
    return await client.request("GET", "streams")


@commands.command()
@click.argument("stream")
@remote(print_fields)
async def untie(client: "Client", stream: str) -> Any:
    """Stop a stream's source and sink, until a document declares them again."""
    return await client.request("DELETE", "streams", stream, "ties")
