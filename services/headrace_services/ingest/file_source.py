"""Moves an input into its stream. A chunk's events, dead letters and bookmark commit together."""

import asyncio
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from msgspec import Struct

from headrace_dscl.elements.document import Stream
from headrace_dscl.network import digest
from headrace_dscl.shapes import Shape
from headrace_engine.engine import WORKERS, Engine
from headrace_engine.log.streams import EncodedBatch, dead_letters
from headrace_engine.stages import DEAD_LETTERS
from headrace_engine.storage.state_tree import StateTree
from headrace_engine.tasks import task_group
from headrace_services.formats.byte_source import ByteSource
from headrace_services.formats.declared import Declared
from headrace_services.formats.reading import decode, letter, reader_for
from headrace_services.formats.records import Chunk, Decoded, InputError, Reader, Reject


class SourceOffset(Struct):
    offset: int = 0
    line: int = 0
    fields: dict[str, Shape] = {}  # msgspec copies it.
    accepted: int = 0
    rejected: int = 0
    done: bool = False
    title: str = ""
    digest: tuple[int, int] = (0, 0)
    """For a pipe, which cannot be looked at beforehand: how many bytes it gave, and their CRC."""


class FileSource:
    def __init__(
        self,
        engine: Engine,
        run: str,
        stream: str,
        declaration: Stream | None,
        path: str,
        tree: StateTree,
    ) -> None:
        self._engine, self._run, self.stream, self._tree = engine, run, stream, tree
        self._declared = Declared().updated(declaration)
        self.path, self.into = path, stream
        """`into` is where its events go."""
        self.source_offset = tree.get(stream, SourceOffset) or SourceOffset()
        self.source_offset.fields |= self._declared.shapes
        self.share_read: float | None = None

    async def run(self) -> None:
        """Raises `InputError`. What was read before that stays in the stream."""
        if self.source_offset.done:
            return
        try:
            feed = ByteSource(self.path, self.source_offset.digest)
            with ThreadPoolExecutor(1, "capture") as thread:
                try:
                    await self._pump(feed, thread)
                finally:
                    feed.abandon()
                    thread.submit(feed.close)
        except InputError as error:
            raise InputError(
                f"cannot read {'standard input' if self.path == '-' else self.path}: {error}"
            ) from None
        self.source_offset.done = True
        self._tree.set(self.stream, self.source_offset)

    async def _pump(self, feed: ByteSource, thread: ThreadPoolExecutor) -> None:
        loop, engine = asyncio.get_running_loop(), self._engine
        reader = await loop.run_in_executor(thread, self._open, feed)
        chunks: Iterator[Chunk] = reader.chunks(self.source_offset.offset)
        # The first chunk goes alone: the others need the fields that it finds.
        room, ahead = asyncio.Semaphore(1), WORKERS
        previous: asyncio.Task[None] | None = None

        async def take(
            chunk: Chunk,
            seen: tuple[int, int],
            share: float | None,
            before: asyncio.Task[None] | None,
        ) -> None:
            nonlocal ahead
            fields, arrived = self.source_offset.fields, round(engine.now() * 1e6)
            decoded, sealed = await engine.work(decode, reader, chunk.content, fields, arrived)
            if before:
                await before
            if fields != self.source_offset.fields:
                decoded, sealed = await engine.work(
                    decode, reader, chunk.content, self.source_offset.fields, arrived
                )
            self.source_offset.digest, self.share_read = seen, share
            self._commit(chunk.offset, decoded, sealed, reader, arrived)
            del chunk, decoded, sealed
            await engine.journal.durable()
            await engine.log[self.into].pace()
            for _ in range(1 + ahead):
                room.release()
            ahead = 0

        async with task_group() as tasks:
            while await room.acquire() and (
                chunk := await loop.run_in_executor(thread, next, chunks, None)
            ):
                previous = tasks.create_task(take(chunk, feed.digest, feed.share_read, previous))
                del chunk

    def _open(self, feed: ByteSource) -> Reader:
        reader = reader_for(feed, self._declared)
        self.source_offset.line, self.source_offset.title = (
            self.source_offset.line or reader.lines_before,
            reader.title,
        )
        return reader

    def _commit(
        self,
        offset: int,
        decoded: Decoded,
        sealed: list[EncodedBatch],
        reader: Reader,
        arrived: int,
    ) -> None:
        log, source_offset = self._engine.log, self.source_offset
        for events in sealed:
            log[self.into].append(events)
            source_offset.accepted += events.table.num_rows
        if decoded.rejects:
            letters = [self._letter(reject, reader) for reject in decoded.rejects]
            log[DEAD_LETTERS].append(EncodedBatch.of(dead_letters(letters, arrived)))
            source_offset.rejected += len(letters)
        source_offset.offset, source_offset.fields = offset, dict(decoded.fields)
        source_offset.line += decoded.lines
        self._tree.set(self.stream, source_offset)

    def _letter(self, reject: Reject, reader: Reader) -> dict[str, Any]:
        number = self.source_offset.line + reject.line + 1
        return letter(
            digest(f"{self._run} {self.stream} {number}".encode()),
            self.stream,
            reject,
            f"{reader.unit} {number}",
            reader.header,
        ) | {"run": self._run}
