"""Child processes, each in a group of its own that does not outlive Headrace."""

import asyncio
import os
import signal
import subprocess
import sys
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any


def signal_group(group: int, number: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(group, number)


class Processes:
    def __init__(self) -> None:
        self._reaper = subprocess.Popen(
            [sys.executable, "-I", "-S", Path(__file__).with_name("reaper.py")],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,
        )

    def _tell(self, number: int) -> None:
        assert self._reaper.stdin
        with suppress(BrokenPipeError):
            self._reaper.stdin.write(b"%d\n" % number)

    @asynccontextmanager
    async def run(
        self, command: Sequence[str], folder: Path, env: Mapping[str, str], **streams: Any
    ) -> AsyncIterator[asyncio.subprocess.Process]:
        """Leaving the block kills all that is left of the group."""
        process = await asyncio.create_subprocess_exec(
            *command, cwd=folder, env=env, start_new_session=True, **streams
        )
        self._tell(process.pid)  # A kill just before this leaves the child running.
        try:
            yield process
        finally:
            signal_group(process.pid, signal.SIGKILL)
            self._tell(-process.pid)
            # Pipes that were not read to their end stay open otherwise, and there is no public way.
            process._transport.close()  # type: ignore[attr-defined]

    def close(self) -> None:
        self._reaper.communicate()
