"""Nodes on PostgreSQL: throughput, the CPU time of each part, and how long a failover takes.

`cluster.py READINGS`
"""

import asyncio
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import AsyncExitStack, closing
from pathlib import Path

import psutil

import headrace
from server import HERE, TOKEN, WINDOW, bodies_of, in_lanes, publish, row, serving

sys.path.append(str(HERE.parent / "tests"))
from support.brokers import Postgres
from support.nodes import Load, answers, leader, three_nodes
from support.shell import Shell, wait_until

ROUNDS = 3
PARTITIONED = (
    '<streams><stream name="readings" partitions="{}" key="sensor"/></streams><composition>'
)
MINE = '<dscl><composition><pipeline from="readings"><mine of="temp" by="sensor"/></pipeline></composition></dscl>'
CHAIN = """<dscl><composition><loop over="range(10)" as="n"><invoke service="work" operation="{}"/></loop></composition></dscl>"""
work = headrace.Service("work")


@work.operation
async def slow() -> None:
    await asyncio.sleep(0.05)


@work.operation
async def heavy() -> None:
    sum(range(400_000))


@work.operation
async def idle() -> None:
    pass


def cpu_seconds(pids):
    family = [m for p in map(psutil.Process, pids) for m in (p, *p.children(recursive=True))]
    return sum(sum(member.cpu_times()[:4]) for member in family)


async def measure(nodes, job):
    """Return a job's rate, and the CPU µs per event or call of the leader, the standbys and PostgreSQL.

    With 0 nodes, the job runs on one server with SQLite.
    """
    async with AsyncExitStack() as stack:
        data = stack.enter_context(tempfile.TemporaryDirectory())
        postgres = stack.enter_context(closing(await asyncio.to_thread(Postgres)))
        options = ["--store", postgres.url] if nodes else []
        clients = [
            await stack.enter_async_context(serving(data, *options)) for _ in range(nodes or 1)
        ]
        while len((await clients[0].request("GET", "nodes"))["helpers"]) < nodes - 1:
            await asyncio.sleep(0.1)
        go = await job(clients, stack)
        groups = (
            [clients[0].process.pid],
            [c.process.pid for c in clients[1:]],
            [postgres.process.pid],
        )
        before = [*map(cpu_seconds, groups)]
        began = time.perf_counter()
        count = await go()
        rate = count / (time.perf_counter() - began)
        return rate, *(
            (cpu_seconds(pids) - used) / count * 1e6
            for pids, used in zip(groups, before, strict=True)
        )


def events(document, partitions, bodies, through=0):
    async def job(clients, stack):
        client = clients[through]
        run = await client.submit(document.replace("<composition>", PARTITIONED.format(partitions)))

        async def go():
            await publish(client, bodies)
            await client.end("readings")
            ended = await client.run(run["id"], "5m")
            assert ended["state"] == "finished"
            return ended["activities"][0]["read"]

        return go

    return job


def calls(operation, runs, lanes=100, capacity=8):
    """Return a job with one endpoint for each node, whose runs are submitted through all nodes in turn.

    The leader executes every run, so only the added endpoints can raise the rate.
    """

    async def job(clients, stack):
        for client in clients:
            env = os.environ | {"HEADRACE_URL": client.url, "HEADRACE_TOKEN": TOKEN}
            command = (
                sys.executable,
                "-m",
                "headrace",
                "host",
                "cluster:work",
                f"--capacity={capacity}",
            )
            host = subprocess.Popen(command, cwd=HERE, env=env, stderr=subprocess.DEVNULL)
            stack.enter_context(host)
            stack.callback(host.kill)
        while len((await clients[0].request("GET", "services"))["endpoints"]) < len(clients):
            await asyncio.sleep(0.1)

        async def one(number):
            ask = clients[number % len(clients)].request
            run = await ask("POST", "runs", body=CHAIN.format(operation).encode(), wait="1m")
            assert run["state"] == "finished"

        async def go():
            count = runs * len(clients)
            await in_lanes(lanes, iter(range(count)), one)
            return count * 10

        return go

    return job


def faults(shell, postgres):
    nodes, wires = three_nodes(shell, postgres)
    nodes[0].register("math", shell.endpoint(), ttl="1h")
    load = Load(nodes)
    load.start()
    for name, fault, mend in (
        ("It is stopped", lambda node: (node.process.terminate(), node.process.wait()), lambda node: node.start("--store", node.store)),
        ("It is killed", lambda node: node.process.kill(), lambda node: node.start("--store", node.store)),
        ("It is frozen", lambda node: node.process.send_signal(signal.SIGSTOP), lambda node: node.process.send_signal(signal.SIGCONT)),
        ("It is cut off from the database", lambda node: wires[node].send_signal(signal.SIGSTOP),
         lambda node: wires[node].send_signal(signal.SIGCONT)),
        ("PostgreSQL crashes, and starts again at once", lambda node: postgres.restart(), lambda node: None),
    ):  # fmt: skip
        load.goes_on()
        node = leader(postgres, nodes)
        began = time.perf_counter()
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
    few = bodies[:15]
    print("\n| Job | Nodes | A second | Leader, µs each | Standbys | PostgreSQL |")
    print("| --- " * 6 + "|")
    for name, nodes, job in (
        ("Window, on SQLite", 0, events(WINDOW, 1, bodies)),
        ("Window", 1, events(WINDOW, 1, bodies)),
        ("Window, published through a standby", 2, events(WINDOW, 1, bodies, through=1)),
        ("Window, 6 partitions", 1, events(WINDOW, 6, bodies)),
        ("`<mine>`, 6 partitions", 1, events(MINE, 6, few)),
        *(("Calls that wait 50 ms, 8 at once for each node", nodes, calls("slow", 60)) for nodes in (1, 3)),
        *(("Calls bound by CPU", nodes, calls("heavy", 40)) for nodes in (1, 3)),
        ("Empty calls, 100 runs at once", 1, calls("idle", 3000, capacity=1000)),
        ("Empty calls, one run: a commit each", 1, calls("idle", 300, lanes=1)),
    ):  # fmt: skip
        results = [asyncio.run(measure(nodes, job)) for _ in range(ROUNDS)]
        rate, *costs = map(statistics.median, zip(*results, strict=True))
        shown = [f"{cost:,.2f}" if cost < 20 else f"{cost:,.0f}" for cost in costs]
        row(name, " | ".join([f"{nodes or 1}", f"{rate:,.0f}", *shown]))
    print("\n| What befalls the leader | Until work is acknowledged again, s |\n| --- | --- |")
    with (
        tempfile.TemporaryDirectory() as folder,
        closing(Postgres()) as postgres,
        closing(Shell(Path(folder))) as shell,
    ):
        faults(shell, postgres)


if __name__ == "__main__":
    main()
