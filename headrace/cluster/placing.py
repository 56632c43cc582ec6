"""Starts, lists and stops nodes on an existing Ray cluster, for `headrace cluster`.

Each node is a detached, named `Keeper` actor. Ray places the actors, and starts one again elsewhere
if its machine is lost.
"""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from typing import Any

import ray

from headrace.cluster.keeper import Keeper, NodeReport
from headrace.language import UsageError

_NAMESPACE = "headrace"
_START_S = 60.0
_ANSWER_S = 3.0
_DRAIN_S = 60.0


class NodeStatus(NodeReport):
    """A node's report, with the name of its actor."""

    name: str


@contextmanager
def connected(address: str) -> Iterator[None]:
    """Connect to the Ray cluster at this address for as long as the context lasts."""
    if address in ("", "local"):  # Ray would start one, which ends with this command.
        raise UsageError("--address must be that of a Ray cluster that is running")
    with redirect_stdout(sys.stderr):  # Ray prints messages of its own.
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
) -> list[NodeStatus]:
    """Start `count` nodes and wait until all answer. If any does not, stop them all and raise."""
    if _keepers():
        raise UsageError("its nodes are up already; use `headrace cluster down` first")
    actor_class = ray.remote(
        lifetime="detached", max_restarts=-1, num_cpus=cpus, scheduling_strategy="SPREAD"
    )(Keeper)
    for number in range(count):
        # Two may land on one machine, so each has a port of its own.
        actor_class.options(name=f"node-{number + 1}").remote(port + number, options, env)
    deadline = time.monotonic() + _START_S
    while late := [node for node in status() if node["state"] not in ("leading", "helping")]:
        failed = [node for node in late if node["state"] == "down"]
        if failed or time.monotonic() > deadline:
            down()
            node = (failed or late)[0]
            raise UsageError(f"{node['name']} did not start: {node['reason']}")
        time.sleep(0.2)
    return status()


def status() -> list[NodeStatus]:
    """Return the status of each node, in the order of their names."""
    pending = {name: keeper.report.remote() for name, keeper in _keepers().items()}
    ray.wait(list(pending.values()), num_returns=len(pending), timeout=_ANSWER_S)
    nodes: list[NodeStatus] = []
    for name, answer in pending.items():
        report: NodeReport
        try:
            report = ray.get(answer, timeout=0)
        except ray.exceptions.RayError:
            report = {"state": "unplaced", "reason": "Ray has no machine with room for it yet"}
        nodes.append({"name": name, **report})
    return nodes


def down() -> list[str]:
    """Stop all nodes and return their names. The leader goes last, lest a standby take over."""
    keepers = _keepers()
    states = {node["name"]: node["state"] for node in status()}
    for name in sorted(keepers, key=lambda name: states[name] == "leading"):
        timeout_s = 0 if states[name] == "unplaced" else _DRAIN_S
        with suppress(ray.exceptions.RayError):
            ray.get(keepers[name].stop.remote(), timeout=timeout_s)
        ray.kill(keepers[name])
    return list(keepers)
