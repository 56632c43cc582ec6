"""Nodes on PostgreSQL: the window job, and how long a fault holds work up. `cluster.py READINGS`."""

import asyncio
import signal
import statistics
import sys
import tempfile
import time
from contextlib import AsyncExitStack, closing
from pathlib import Path

import psutil

from server import HERE, bodies_of, row, serving, window_rate

sys.path.append(str(HERE.parent / "tests"))
from support.brokers import Postgres
from support.nodes import Load, answers, leader, three_nodes
from support.shell import Shell, wait_until


def seconds_used(pid):
    family = [process := psutil.Process(pid), *process.children(recursive=True)]
    return sum(sum(member.cpu_times()[:4]) for member in family)


async def window(bodies, nodes):
    """On SQLite with no nodes; else through the last of them."""
    async with AsyncExitStack() as stack:
        data = stack.enter_context(tempfile.TemporaryDirectory())
        postgres = stack.enter_context(closing(await asyncio.to_thread(Postgres)))
        options = ["--store", postgres.url] * bool(nodes)
        clients = [
            await stack.enter_async_context(serving(data, *options)) for _ in range(nodes or 1)
        ]
        await asyncio.sleep(0.5)
        pids = clients[0].process.pid, postgres.process.pid
        before = [*map(seconds_used, pids)]
        rate = await window_rate(clients[-1], bodies)
        return rate, *(
            (seconds_used(pid) - used) / 2 for pid, used in zip(pids, before, strict=True)
        )


def faults(shell, postgres):
    nodes, wires = three_nodes(shell, postgres)
    nodes[0].register("math", shell.endpoint(), ttl="1h")
    (load := Load(nodes)).start()
    for name, fault, mend in (
        ("It is stopped", lambda node: (node.process.terminate(), node.process.wait()), lambda node: node.start("--store", node.store)),
        ("It is killed", lambda node: node.process.kill(), lambda node: node.start("--store", node.store)),
        ("It is frozen", lambda node: node.process.send_signal(signal.SIGSTOP), lambda node: node.process.send_signal(signal.SIGCONT)),
        ("It is cut off from the database", lambda node: wires[node].send_signal(signal.SIGSTOP),
         lambda node: wires[node].send_signal(signal.SIGCONT)),
        ("PostgreSQL crashes, and starts again at once", lambda node: postgres.restart(), lambda node: None),
    ):  # fmt: skip
        load.goes_on()
        node, began = leader(postgres, nodes), time.perf_counter()
        fault(node)
        load.goes_on(3)
        row(name, f"{time.perf_counter() - began:.1f}")
        mend(node)
        time.sleep(1)
        wait_until(lambda: all(map(answers, nodes)))
    load.is_over = True
    load.join()


def main():
    bodies = bodies_of(Path(sys.argv[1]))
    print(
        "\n| The window job, served | Events/s | Node, µs an event | PostgreSQL, µs an event |\n| --- | --- | --- | --- |"
    )
    names = "SQLite", "PostgreSQL", "PostgreSQL, through a node that stands by"
    turns = [[asyncio.run(window(bodies, nodes)) for nodes in range(3)] for _ in range(3)]
    for name, results in zip(names, zip(*turns, strict=True), strict=True):
        rate, node, database = map(statistics.median, zip(*results, strict=True))
        row(name, f"{rate:,.0f} | {node:.2f} | {database:.2f}")
    print(
        "\n| What befalls the node that works | Until work is acknowledged again, s |\n| --- | --- |"
    )
    with (
        tempfile.TemporaryDirectory() as folder,
        closing(Postgres()) as postgres,
        closing(Shell(Path(folder))) as shell,
    ):
        faults(shell, postgres)


if __name__ == "__main__":
    main()
