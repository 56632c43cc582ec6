"""The Ray actor that supervises one `headrace serve` on its machine."""

import asyncio
import os
import signal
import sys
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, Literal, NotRequired, TypedDict

import msgspec
import ray

from headrace.daemon import url_of
from headrace_broker.processes import Processes

_RESTART_DELAY_S = 1.0

NodeState = Literal["unplaced", "starting", "leading", "helping", "down"]
"""A standby is `helping`. A node is `unplaced` while its actor does not answer."""
_STATE_AFTER_EVENT: dict[str, NodeState] = {
    "serving": "leading",
    "helping": "helping",
    "store lost": "starting",
    "store failed": "down",
}


class NodeReport(TypedDict):
    """A node as `headrace cluster status` shows it. An unplaced node lacks the optional fields."""

    url: NotRequired[str]
    state: NodeState
    pid: NotRequired[int | None]
    reason: str | None
    machine: NotRequired[str]


class Keeper:
    """Runs a node as a child process, restarts it when it exits, and reads its state from its log."""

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
        self._report: NodeReport = {
            "url": url_of(host, port, None),
            "state": "starting",
            "pid": None,
            "reason": None,
        }
        self._is_wanted = True
        self._supervising = asyncio.ensure_future(self._supervise())

    async def _supervise(self) -> None:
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
                    reading = asyncio.create_task(self._read_log(process))
                    await process.wait()
                await reading
                self._report["state"] = "down"
                self._report["pid"] = None
                if self._is_wanted:
                    await asyncio.sleep(_RESTART_DELAY_S)

    async def _read_log(self, process: asyncio.subprocess.Process) -> None:
        """Copy the node's log to Ray's, and update the report from it."""
        assert process.stderr
        async for line in process.stderr:
            text = line.decode(errors="replace")
            sys.stderr.write(text)
            try:
                record = msgspec.json.decode(line, type=dict[str, Any])
            except msgspec.DecodeError:
                # A node that cannot start says why in plain text.
                if self._report["state"] in ("starting", "down"):
                    self._report["reason"] = text.strip().removeprefix("headrace: ")
                continue
            if state := _STATE_AFTER_EVENT.get(record.get("event", "")):
                self._report["state"] = state
                self._report["reason"] = record.get("reason")

    async def report(self) -> NodeReport:
        return {**self._report, "machine": ray.get_runtime_context().get_node_id()[:12]}

    async def stop(self) -> None:
        """Stop the node gracefully, so that its calls in flight finish, and wait until it has exited."""
        self._is_wanted = False
        if pid := self._report["pid"]:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGTERM)
        await self._supervising
