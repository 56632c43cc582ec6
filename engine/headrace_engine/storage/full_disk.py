"""How a server's embedded store goes on when its disk has no room at all.

A commit that finds no room is rolled back. The store then gives up its *spare file*, and tries again.
If that is not enough, the store is *stalled*: it repeats the commit until there is room. Memory is
ahead of the disk meanwhile, but nothing leaves the process before it is durable (`journal.py`).
"""

import asyncio
import shutil
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path

from headrace_engine.storage import StoreFullError
from headrace_engine.storage.directory import SPARE_FILE, open_private

SPARE_BYTES = 2**22
_ROOM_FOR_SPARE_BYTES = 4 * SPARE_BYTES
_RETRY_S = 1.0


class SpareFile:
    """Disk space that no other program can take, for the commits that deleting needs."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self.is_held = False

    @property
    def has_room(self) -> bool:
        return shutil.disk_usage(self._directory).free >= _ROOM_FOR_SPARE_BYTES

    def hold(self) -> None:
        """Take as much of the space as there is."""
        if not self.is_held:
            self.is_held = True
            with (
                suppress(OSError),
                open(self._path, "wb", buffering=0, opener=open_private) as file,
            ):
                file.write(bytes(SPARE_BYTES))

    def release(self) -> None:
        self.is_held = False
        self._path.unlink(missing_ok=True)

    @property
    def _path(self) -> Path:
        return self._directory / SPARE_FILE


class Stall:
    """Whether the store is stalled. A store that is given none fails at a full disk instead."""

    def __init__(self, on_change: Callable[[StoreFullError | None], object]) -> None:
        """`on_change` is given the error with which a stall begins, and None at its end."""
        self._on_change = on_change
        self._stalled = asyncio.Event()
        self._has_given_up = False

    @property
    def is_on(self) -> bool:
        return self._stalled.is_set()

    async def wait_to_retry(self, error: StoreFullError) -> None:
        if self._has_given_up:
            raise error
        if not self.is_on:
            self._stalled.set()
            self._on_change(error)
        await asyncio.sleep(_RETRY_S)

    def end(self) -> None:
        if self.is_on:
            self._stalled.clear()
            self._on_change(None)

    def give_up(self) -> None:
        """From now on, a commit that finds no room fails. The server is about to end anyway."""
        self._has_given_up = True

    async def unless_on(self, wait: Callable[[], Awaitable[None]]) -> None:
        """Wait for something that needs a commit, but only until the store is stalled."""
        waits = [asyncio.ensure_future(each) for each in (wait(), self._stalled.wait())]
        try:
            await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for each in waits:
                each.cancel()
