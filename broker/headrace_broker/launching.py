"""How one of a pool's processes is started, and where it then listens."""

import socket
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import msgspec

from headrace_broker.config import PoolConfig
from headrace_broker.kit.wire import POOL_FILE
from headrace_broker.transports import templates

RAY_LAUNCH_VARIABLE = "HEADRACE_RAY_ORDER"
"""Passes a `Placement` and a `Launch`, as JSON, to the program in `on_ray.py`."""
PLACEHOLDERS = {"host", "port"}


class Launch(NamedTuple):
    """The command and environment that start a process, and the URL at which it will listen."""

    command: list[str]
    env: dict[str, str]
    url: str = ""
    """Empty on Ray, where the URL is written later to the kit file's sibling with suffix `.url`."""


def launch_at(host: str, command: list[str], kit_file: Path) -> Launch:
    """Choose a free port on `host`, and pass it in the command's placeholders and environment."""
    is_v6 = ":" in host
    with socket.socket(socket.AF_INET6 if is_v6 else socket.AF_INET) as probe:
        probe.bind((host, 0))
        port = probe.getsockname()[1]
    return Launch(
        [templates.fill(word, {"host": host, "port": port}) for word in command],
        {"HOST": host, "PORT": str(port), POOL_FILE: str(kit_file)},
        f"http://[{host}]:{port}" if is_v6 else f"http://{host}:{port}",
    )


def launch(policy: PoolConfig, env: Mapping[str, str], kit_file: Path) -> Launch:
    """Return how to start one of a pool's processes, locally or on Ray.

    `env` is what the operator has given the service. No other variable of this process goes to Ray.
    """
    if not policy.ray:
        return launch_at("127.0.0.1", policy.command, kit_file)
    encoded = msgspec.json.encode((policy.ray, Launch(policy.command, dict(env)))).decode()
    command = [sys.executable, "-P", "-m", "headrace_broker.on_ray"]
    return Launch(command, {RAY_LAUNCH_VARIABLE: encoded, POOL_FILE: str(kit_file)})
