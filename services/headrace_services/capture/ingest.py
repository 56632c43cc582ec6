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
from headrace_engine.log import Sealed, dead_letters
from headrace_engine.place import Place
from headrace_engine.stages import DEAD_LETTERS
from headrace_engine.tasks import task_group
from headrace_services.capture.declared import Declared
from headrace_services.capture.feed import Feed
from headrace_services.capture.reading import decode, letter, reader_for
from headrace_services.capture.records import Chunk, Decoded, InputError, Reader, Reject


class Bookmark(Struct):
    offset: int = 0
    line: int = 0
    fields: dict[str, Shape] = {}  # msgspec copies it.
    accepted: int = 0
    rejected: int = 0
    done: bool = False
    title: str = ""
    digest: tuple[int, int] = (0, 0)
    """For a pipe, which cannot be looked at beforehand: how many bytes it gave, and their CRC."""


class Capture:
    def __init__(
        self,
        engine: Engine,
        run: str,
        stream: str,
        declaration: Stream | None,
        path: str,
        place: Place,
    ) -> None:
        self._engine, self._run, self.stream, self._place = engine, run, stream, place
        self._declared = Declared().updated(declaration)
        self.path, self.into = path, stream
        """`into` is where its events go."""
        self.bookmark = place.get(stream, Bookmark) or Bookmark()
        self.bookmark.fields |= self._declared.shapes
        self.share_read: float | None = None

    async def run(self) -> None:
        """Raises `InputError`. What was read before that stays in the stream."""
        if self.bookmark.done:
            return
        try:
            feed = Feed(self.path, self.bookmark.digest)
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
        self.bookmark.done = True
        self._place.set(self.stream, self.bookmark)

    async def _pump(self, feed: Feed, thread: ThreadPoolExecutor) -> None:
        loop, engine = asyncio.get_running_loop(), self._engine
        reader = await loop.run_in_executor(thread, self._open, feed)
        chunks: Iterator[Chunk] = reader.chunks(self.bookmark.offset)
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
            fields, arrived = self.bookmark.fields, round(engine.now() * 1e6)
            decoded, sealed = await engine.work(decode, reader, chunk.content, fields, arrived)
            if before:
                await before
            if fields != self.bookmark.fields:
                decoded, sealed = await engine.work(
                    decode, reader, chunk.content, self.bookmark.fields, arrived
                )
            self.bookmark.digest, self.share_read = seen, share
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

    def _open(self, feed: Feed) -> Reader:
        reader = reader_for(feed, self._declared)
        self.bookmark.line, self.bookmark.title = (
            self.bookmark.line or reader.lines_before,
            reader.title,
        )
        return reader

    def _commit(
        self, offset: int, decoded: Decoded, sealed: list[Sealed], reader: Reader, arrived: int
    ) -> None:
        log, bookmark = self._engine.log, self.bookmark
        for events in sealed:
            log[self.into].append(events)
            bookmark.accepted += events.table.num_rows
        if decoded.rejects:
            letters = [self._letter(reject, reader) for reject in decoded.rejects]
            log[DEAD_LETTERS].append(Sealed.of(dead_letters(letters, arrived)))
            bookmark.rejected += len(letters)
        bookmark.offset, bookmark.fields = offset, dict(decoded.fields)
        bookmark.line += decoded.lines
        self._place.set(self.stream, bookmark)

    def _letter(self, reject: Reject, reader: Reader) -> dict[str, Any]:
        number = self.bookmark.line + reject.line + 1
        return letter(
            digest(f"{self._run} {self.stream} {number}".encode()),
            self.stream,
            reject,
            f"{reader.unit} {number}",
            reader.header,
        ) | {"run": self._run}
