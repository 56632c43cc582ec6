"""Files as a sink: one that holds the stream as it stands, or numbered parts that hold all its events."""

import asyncio
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import pyarrow as pa

from headrace_engine.log import BATCH_ROWS_MAX
from headrace_engine.rows import tables
from headrace_engine.rows.tables import REVISED, Table
from headrace_engine.store.shelf import sync_directory
from headrace_engine.tasks import Scope
from headrace_services.connectors.link import ConnectorError
from headrace_services.connectors.sink_link import SinkLink
from headrace_services.outputs.formats import CELLS, WHOLE, Writer
from headrace_services.outputs.output import Output, OutputError

_PART_S = 5.0
"""How long a part gathers events, unless it is full."""
_REST = 10
"""After writing a file anew, a sink rests this many times as long."""


async def sink(link: SinkLink) -> None:
    path = Path(link.url)
    if (
        path.name.count("*") > 1
        or "*" in str(path.parent)
        or ("*" in path.name and path.suffix == ".gz")
    ):
        raise ConnectorError(
            "a sink's path may have one *, in the name of a file that is not gzipped"
        )
    path.parent.mkdir(parents=True, exist_ok=True)
    if not link.place.get("claimed", bool):
        if taken := next(
            (file for file in path.parent.glob(path.name) if file.stat().st_size), None
        ):
            raise ConnectorError(
                f"{taken} is there already, and this data directory did not write it; move it away"
            )
        link.place.set("claimed", True)
    link.connected()
    try:
        await (_write_parts if "*" in path.name else _keep_file)(link, path)
    except OutputError as error:
        raise ConnectorError(str(error)) from None


async def _rest(link: SinkLink, seconds: float) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await link.moved.until(lambda: link.is_hurried, Scope())


@contextmanager
def _in_place_of(path: Path) -> Iterator[Path]:
    """A reader sees the old file or the new one, whole."""
    yield (partial := path.with_name(f".partial.{path.name}"))
    partial.replace(path)
    sync_directory(path.parent)


def _write(file: BinaryIO, suffix: str, table: Table, is_started: bool = False) -> int:
    writer = Writer(file, suffix, table.select(tables.visible(table)).schema, is_started)
    writer.add(table)
    writer.close()
    file.flush()
    os.fsync(file.fileno())
    return file.tell()


async def _write_parts(link: SinkLink, pattern: Path) -> None:
    """A part is named by its first event, so one that a crash has left is written over."""

    def write(offset: int, parts: list[Table]) -> None:
        path = pattern.with_name(pattern.name.replace("*", f"{offset:012d}"))
        with _in_place_of(path) as partial, partial.open("wb") as file:
            _write(file, path.suffix.lower(), tables.with_retracted(tables.concat(parts)))

    while await link.stream.has(start := link.delivered, Scope()):
        if link.stream.head.size - start < BATCH_ROWS_MAX:
            await _rest(link, _PART_S)
        offset, stop, parts = start, min(link.stream.head.size, start + BATCH_ROWS_MAX), []
        while offset < stop:
            parts.append(await link.stream.read(offset, stop - offset))
            offset += parts[-1].num_rows
        await link.engine.journal.durable()
        await asyncio.to_thread(write, start, parts)
        link.advance(stop)


async def _keep_file(link: SinkLink, path: Path) -> None:
    """Events are appended where they can be. A revision or a new column has the file written anew."""
    suffix = path.suffix.lower()
    link.place.set("rewrites", True)

    def append(table: Table, size: int, names: list[str]) -> int:
        if suffix in CELLS:
            table = pa.table(
                {
                    n: table[n] if n in table.column_names else pa.nulls(table.num_rows)
                    for n in names
                }
            )
        with path.open("r+b") as file:
            file.truncate(file.seek(size))  # A crash may have left more than was recorded.
            return _write(file, suffix, table, is_started=True)

    while await link.stream.has(offset := link.delivered, Scope()):
        table, (size, names) = (
            await link.stream.read(offset),
            link.place.get("file", list) or (0, []),
        )
        await link.engine.journal.durable()
        if (
            0 < size <= (path.stat().st_size if path.exists() else 0)
            and suffix not in (*WHOLE, ".gz")
            and tables.flag(table, REVISED) is None
            and (suffix not in CELLS or {*tables.visible(table)} <= {*names})
        ):
            link.place.set("file", [await asyncio.to_thread(append, table, size, names), names])
            link.advance(offset + table.num_rows)
            continue
        link.place.drop("file")
        await link.engine.journal.durable()
        began, stop = time.monotonic(), link.stream.head.size
        with _in_place_of(path) as partial:
            output = Output(link.engine, link.stream.name, str(partial), -1)
            await output.write_up_to(stop)
        link.place.set("file", [path.stat().st_size if output.rows else 0, output.columns])
        link.advance(stop)
        await _rest(link, _REST * (time.monotonic() - began))
