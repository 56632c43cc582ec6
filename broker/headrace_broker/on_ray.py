"""The local proxy for a pool's process on Ray. It exits when the remote process does.

This program is the Ray driver that owns the actor that runs the command, so Ray ends the actor
however this program ends. It also keeps Ray's threads, and its ways of ending a driver, out of the
server.
"""

import asyncio
import os
import signal
import socket
import sys
import tempfile
from contextlib import AsyncExitStack, closing, suppress
from pathlib import Path

import msgspec
import ray

from headrace_broker.config import Placement
from headrace_broker.kit.wire import POOL_FILE
from headrace_broker.launching import RAY_LAUNCH_VARIABLE, Launch, launch_at
from headrace_broker.processes import Processes, signal_group

_READY_POLL_S = 0.05


class Runner:
    """The Ray actor that runs the pool's command as a child process."""

    async def start(self, command: list[str], folder: str, env: dict[str, str]) -> str | None:
        """Start the command. Return its URL once it listens, or None if it ends first."""
        self._held = held = AsyncExitStack()
        self._kit = Path(held.enter_context(tempfile.TemporaryDirectory()), "kit")
        host = ray.util.get_node_ip_address()
        launch = launch_at(host, command, self._kit)
        processes = held.enter_context(closing(Processes()))
        self._process = await held.enter_async_context(
            processes.run(launch.command, Path(folder), os.environ | env | launch.env)
        )
        while self._process.returncode is None:
            with suppress(OSError), socket.create_connection((host, int(launch.env["PORT"])), 1):
                return launch.url
            await asyncio.sleep(_READY_POLL_S)
        return None

    async def kit(self) -> bytes:
        """Return the `Kit` that the process has written, or nothing if it is not a host."""
        return self._kit.read_bytes() if self._kit.exists() else b""

    async def stop(self) -> None:
        signal_group(self._process.pid, signal.SIGTERM)

    async def status(self) -> int:
        """Wait for the process to end, clean up, and return its exit status."""
        async with self._held:
            return await self._process.wait()


async def _run_on_ray(placement: Placement, launch: Launch, kit_file: Path) -> int:
    as_actor = ray.remote(
        num_cpus=placement.cpus, num_gpus=placement.gpus, scheduling_strategy="SPREAD"
    )
    runner = as_actor(Runner).remote()
    if url := await runner.start.remote(launch.command, str(Path.cwd()), launch.env):
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, runner.stop.remote)
        if kit := await runner.kit.remote():
            kit_file.write_bytes(kit)
        kit_file.with_suffix(".partial").write_text(url)
        kit_file.with_suffix(".partial").rename(kit_file.with_suffix(".url"))
    return int(await runner.status.remote())


if __name__ == "__main__":
    encoded = os.environ.pop(RAY_LAUNCH_VARIABLE)
    placement, launch = msgspec.json.decode(encoded, type=tuple[Placement, Launch])
    try:
        ray.init(placement.address, logging_level="error")
        sys.exit(asyncio.run(_run_on_ray(placement, launch, Path(os.environ[POOL_FILE]))))
    except (ConnectionError, ValueError, ray.exceptions.RayError) as error:
        sys.exit(f"on Ray: {error}")
