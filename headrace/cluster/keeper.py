"""The Ray actor that keeps one `headrace serve` going on its machine."""

import asyncio
import os
import signal
import sys
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import msgspec
import ray

from headrace.daemon import url_of
from headrace_broker.processes import Processes

_AGAIN_S = 1.0
_STATES = {"serving": "leading", "helping": "helping", "store lost": "starting"}


class Keeper:
    def __init__(self, port: int, options: list[str], env: dict[str, str]) -> None:
        host = ray.util.get_node_ip_address()
        self._command = [
            sys.executable,
            "-m",
            "headrace",
            "serve",
            "--host",
            host,
            "--port",
            str(port),
            *options,
        ]
        self._env = os.environ | env
        self._report: dict[str, Any] = {
            "url": url_of(host, port, None),
            "state": "starting",
            "pid": None,
            "reason": None,
        }
        self._is_wanted = True
        self._keeping = asyncio.ensure_future(self._keep())

    async def _keep(self) -> None:
        with closing(Processes()) as processes:
            while self._is_wanted:
                async with processes.run(
                    self._command,
                    Path.cwd(),
                    self._env,
                    stderr=asyncio.subprocess.PIPE,
                    limit=2**24,
                ) as process:
                    self._report["pid"] = process.pid
                    hearing = asyncio.create_task(self._hear(process))
                    await process.wait()
                await hearing
                self._report |= {"state": "down", "pid": None}
                await asyncio.sleep(_AGAIN_S * self._is_wanted)

    async def _hear(self, process: asyncio.subprocess.Process) -> None:
        """Its log goes on to Ray's."""
        assert process.stderr
        async for line in process.stderr:
            sys.stderr.write(text := line.decode(errors="replace"))
            with suppress(msgspec.DecodeError):
                said = msgspec.json.decode(line, type=dict[str, Any])
                state = _STATES.get(said.get("event", ""))
                if state or said.get("event") == "store failed":
                    self._report |= {"state": state or "down", "reason": said.get("reason")}
                continue
            if self._report["state"] in ("starting", "down"):
                self._report["reason"] = text.strip().removeprefix("headrace: ")

    async def report(self) -> dict[str, Any]:
        return self._report | {"machine": ray.get_runtime_context().get_node_id()[:12]}

    async def stop(self) -> None:
        """Calls under way finish."""
        self._is_wanted = False
        if pid := self._report["pid"]:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGTERM)
        await self._keeping
