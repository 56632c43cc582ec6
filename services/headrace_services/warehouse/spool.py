"""Keeps an answer on disk for a client that reads slowly, so that its worker is free for others.

The spool holds one part in memory, and the rest in a file that has no name, so no crash leaves it
behind. If the disk has no room, the worker waits for the client.
"""

import asyncio
import os
import tempfile
from collections import deque
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, suppress
from typing import IO, NamedTuple

from headrace_dscl.errors import InvalidError
from headrace_engine.storage.spilling import SpillSpace


class _Extent(NamedTuple):
    """Where a part is in the file."""

    size: int
    offset: int


async def spooled(
    parts: AsyncGenerator[bytes], space: SpillSpace, patience_s: float
) -> AsyncGenerator[bytes]:
    """Yield the same parts, but take them as fast as they come.

    If the reader takes nothing for `patience_s`, the rest is dropped, and it gets an error.
    """
    spool = _Spool(space, patience_s)
    filling = asyncio.create_task(spool.fill(parts))
    try:
        while (part := await spool.take()) is not None:
            yield part
    finally:
        filling.cancel()
        await asyncio.wait([filling])


class _Spool:
    """A queue of parts, for one task that fills it and one that takes from it."""

    def __init__(self, space: SpillSpace, patience_s: float) -> None:
        self._space = space
        self._patience_s = patience_s
        self._parts: deque[bytes | _Extent | Exception | None] = deque()
        """None follows the last part."""
        self._uses_disk = False
        self._file: IO[bytes] | None = None
        self._file_bytes = 0
        self._thread = ThreadPoolExecutor(1, "spool")
        """Does all that touches the file, in order. It is started by the first write."""
        self._was_added = asyncio.Event()
        self._was_taken = asyncio.Event()

    async def fill(self, parts: AsyncGenerator[bytes]) -> None:
        """Add the parts, and then keep the file until they have been taken."""
        try:
            async with aclosing(parts):
                async for part in parts:
                    await self._store(part)
            self._add(None)
            if self._uses_disk:
                await self._wait_until_empty()
        except Exception as error:
            if self._uses_disk:
                self._parts.clear()
            self._add(error)
        finally:
            if self._uses_disk:
                self._thread.submit(self._close)
            self._thread.shutdown(wait=False)

    async def take(self) -> bytes | None:
        while not self._parts:
            self._was_added.clear()
            await self._was_added.wait()
        part = self._parts.popleft()
        self._was_taken.set()
        if isinstance(part, Exception):
            raise part
        if isinstance(part, _Extent):
            return await self._on_thread(self._read, part)
        return part

    async def _store(self, part: bytes) -> None:
        if self._parts and self._has_room(len(part)):
            self._uses_disk = True
            with suppress(OSError):
                self._add(await self._on_thread(self._write, part))
                return
        await self._wait_until_empty()
        self._add(part)

    def _has_room(self, size_bytes: int) -> bool:
        """A spool takes at most half of what would be free without it."""
        return self._file_bytes + 2 * size_bytes <= self._space.unpromised_bytes()

    def _add(self, part: bytes | _Extent | Exception | None) -> None:
        self._parts.append(part)
        self._was_added.set()

    async def _wait_until_empty(self) -> None:
        while self._parts:
            self._was_taken.clear()
            try:
                await asyncio.wait_for(self._was_taken.wait(), self._patience_s)
            except TimeoutError:
                message = f"the answer was not read for {self._patience_s:g} s"
                raise InvalidError(message, "read it as it comes") from None

    async def _on_thread[A, T](self, action: Callable[[A], T], argument: A) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, action, argument)

    # On the spool's thread.

    def _write(self, part: bytes) -> _Extent:
        if not self._file:
            self._space.folder.mkdir(mode=0o700, exist_ok=True)
            self._file = tempfile.TemporaryFile(dir=self._space.folder)  # noqa: SIM115
        extent = _Extent(len(part), self._file_bytes)
        self._file.seek(extent.offset)
        self._file.write(part)
        self._file.flush()
        self._file_bytes += len(part)
        return extent

    def _read(self, extent: _Extent) -> bytes:
        assert self._file
        return os.pread(self._file.fileno(), extent.size, extent.offset)

    def _close(self) -> None:
        if self._file:
            self._file.close()
