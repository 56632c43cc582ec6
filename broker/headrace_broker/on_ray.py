"""A pool's process on Ray. This program stands in for it here, and ends when it does.

It owns the actor that runs the command, so Ray ends that however this ends. Ray's own threads and
its ways of ending a driver stay out of the server.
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
from headrace_broker.launching import ORDER, Launch, launch_at
from headrace_broker.processes import Processes, signal_group

_LOOK_S = 0.05


class Runner:
    async def start(self, command: list[str], folder: str, names: dict[str, str]) -> str | None:
        """Its URL once it listens, or None if it ends first."""
        self._held = held = AsyncExitStack()
        self._kit = Path(held.enter_context(tempfile.TemporaryDirectory()), "kit")
        launch = launch_at(host := ray.util.get_node_ip_address(), command, self._kit)
        self._process = await held.enter_async_context(
            held.enter_context(closing(Processes())).run(
                launch.command, Path(folder), os.environ | names | launch.env
            )
        )
        while self._process.returncode is None:
            with suppress(OSError), socket.create_connection((host, int(launch.env["PORT"])), 1):
                return launch.url
            await asyncio.sleep(_LOOK_S)
        return None

    async def kit(self) -> bytes:
        return self._kit.read_bytes() if self._kit.exists() else b""

    async def stop(self) -> None:
        signal_group(self._process.pid, signal.SIGTERM)

    async def status(self) -> int:
        async with self._held:
            return await self._process.wait()


async def _stand_in(placement: Placement, launch: Launch, kit_file: Path) -> int:
    kind = ray.remote(
        num_cpus=placement.cpus, num_gpus=placement.gpus, scheduling_strategy="SPREAD"
    )
    runner = kind(Runner).remote()
    if url := await runner.start.remote(launch.command, str(Path.cwd()), launch.env):
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, runner.stop.remote)
        if kit := await runner.kit.remote():
            kit_file.write_bytes(kit)
        kit_file.with_suffix(".partial").write_text(url)
        kit_file.with_suffix(".partial").rename(kit_file.with_suffix(".url"))
    return int(await runner.status.remote())


if __name__ == "__main__":
    order = msgspec.json.decode(os.environ.pop(ORDER), type=tuple[Placement, Launch])
    try:
        ray.init(order[0].address, logging_level="error")
        sys.exit(asyncio.run(_stand_in(*order, Path(os.environ[POOL_FILE]))))
    except (ConnectionError, ValueError, ray.exceptions.RayError) as error:
        sys.exit(f"on Ray: {error}")
