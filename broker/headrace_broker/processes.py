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

from headrace_broker.secrets import Secrets

_CHUNK_BYTES = 2**16
_LINE_BYTES_MAX = 2**20
_LAST_OUTPUT_S = 0.5


def signal_group(group: int, number: int) -> None:
    """Send a signal to a process group, if it still exists."""
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(group, number)


@asynccontextmanager
async def relaying(output: asyncio.StreamReader | None, secrets: Secrets) -> AsyncIterator[None]:
    """Copy a child's output, if it is piped, to standard error without the secrets."""
    if output is None:
        yield
        return
    by_line = Secrets(line for value in secrets.values for line in value.splitlines())
    relay = asyncio.create_task(_relay(output, by_line))
    try:
        yield
    finally:
        try:
            await asyncio.wait([relay], timeout=_LAST_OUTPUT_S)
        finally:
            relay.cancel()


async def _relay(output: asyncio.StreamReader, secrets: Secrets) -> None:
    """Copy output to standard error in whole lines, as a secret may arrive in two reads."""
    pending = b""
    while chunk := await output.read(_CHUNK_BYTES):
        pending += chunk
        end = max(pending.rfind(b"\n"), pending.rfind(b"\r")) + 1
        if not end and len(pending) > _LINE_BYTES_MAX:
            end = len(pending)
        _log(secrets.hide(pending[:end]))
        pending = pending[end:]
    _log(secrets.hide(pending))


def _log(data: bytes) -> None:
    with suppress(OSError):  # The child must not block because our own log is closed.
        sys.stderr.buffer.write(data)
        sys.stderr.buffer.flush()


class Processes:
    """Starts child processes, and a reaper (`reaper.py`) that kills them if Headrace dies."""

    def __init__(self) -> None:
        self._reaper = subprocess.Popen(
            [sys.executable, "-I", "-S", Path(__file__).with_name("reaper.py")],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,
        )

    def _notify_reaper(self, number: int) -> None:
        assert self._reaper.stdin
        with suppress(BrokenPipeError):
            self._reaper.stdin.write(b"%d\n" % number)

    @asynccontextmanager
    async def run(
        self, command: Sequence[str], folder: Path, env: Mapping[str, str], **streams: Any
    ) -> AsyncIterator[asyncio.subprocess.Process]:
        """Start a command in a new process group. Leaving the block kills what is left of it."""
        process = await asyncio.create_subprocess_exec(
            *command, cwd=folder, env=env, start_new_session=True, **streams
        )
        self._notify_reaper(process.pid)  # A kill just before this leaves the child running.
        try:
            yield process
        finally:
            signal_group(process.pid, signal.SIGKILL)
            self._notify_reaper(-process.pid)
            # Pipes that were not read to their end stay open otherwise, and there is no public way.
            process._transport.close()  # type: ignore[attr-defined]

    def close(self) -> None:
        self._reaper.communicate()
