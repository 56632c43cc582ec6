"""Nodes on an existing Ray cluster, which places them and replaces those whose machine has gone."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from typing import Any

import ray

from headrace.cluster.keeper import Keeper
from headrace.language import UsageError

_NAMESPACE = "headrace"
_START_S, _ANSWER_S, _DRAIN_S = 60.0, 3.0, 60.0


@contextmanager
def connected(address: str) -> Iterator[None]:
    if address in ("", "local"):  # Ray would start one, which ends with this command.
        raise UsageError("--address must be that of a Ray cluster that is running")
    with redirect_stdout(sys.stderr):  # Ray prints its news.
        try:
            ray.init(address, namespace=_NAMESPACE, logging_level="error", log_to_driver=False)
        except (ConnectionError, ValueError) as error:
            raise UsageError(f"cannot reach Ray: {error}") from None
        try:
            yield
        finally:
            ray.shutdown()


def _keepers() -> dict[str, Any]:
    return {name: ray.get_actor(name) for name in sorted(ray.util.list_named_actors())}


def up(
    count: int, port: int, cpus: float, options: list[str], env: dict[str, str]
) -> list[dict[str, Any]]:
    """All of them start, or none stays."""
    if _keepers():
        raise UsageError("its nodes are up already; use `headrace cluster down` first")
    kind = ray.remote(
        lifetime="detached", max_restarts=-1, num_cpus=cpus, scheduling_strategy="SPREAD"
    )(Keeper)
    for number in range(count):
        # Two may land on one machine, so each has a port of its own.
        kind.options(name=f"node-{number + 1}").remote(port + number, options, env)
    deadline = time.monotonic() + _START_S
    while late := [node for node in status() if node["state"] not in ("leading", "helping")]:
        failed = [node for node in late if node["state"] == "down"]
        if failed or time.monotonic() > deadline:
            down()
            node = (failed or late)[0]
            raise UsageError(f"{node['name']} did not start: {node['reason']}")
        time.sleep(0.2)
    return status()


def status() -> list[dict[str, Any]]:
    asked, found = {name: keeper.report.remote() for name, keeper in _keepers().items()}, []
    ray.wait(list(asked.values()), num_returns=len(asked), timeout=_ANSWER_S)
    for name, answer in asked.items():
        report = {"state": "unplaced", "reason": "Ray has no machine with room for it yet"}
        with suppress(ray.exceptions.RayError):
            report = ray.get(answer, timeout=0)
        found.append({"name": name} | report)
    return found


def down() -> list[str]:
    """Helpers go first, lest one takes over."""
    keepers, states = _keepers(), {node["name"]: node["state"] for node in status()}
    for name in sorted(keepers, key=lambda name: states[name] == "leading"):
        with suppress(ray.exceptions.RayError):
            ray.get(
                keepers[name].stop.remote(), timeout=0 if states[name] == "unplaced" else _DRAIN_S
            )
        ray.kill(keepers[name])
    return list(keepers)
