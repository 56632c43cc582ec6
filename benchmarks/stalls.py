"""The longest stall of a server's event loop under bursts of control flow.

Usage: `stalls.py [--count N] [CASE...]`. A stall is the CPU time that the loop's thread spends between
two iterations, so it does not depend on what else the machine runs. The column "collector" is the
longest pause for garbage collection, on any thread. The column "innocent run" is the CPU time that the
whole process spends, at most, while a workflow of one call goes from its submission to its end.
"""

import argparse
import asyncio
import gc
import tempfile
import time
from contextlib import asynccontextmanager
from pathlib import Path

import uvloop

import headrace
from headrace import daemon

INNOCENT = """<dscl name="innocent"><composition>
    <invoke service="echo" operation="echo"><parameter name="n" value="1"/></invoke>
</composition></dscl>"""


class Meter:
    """Records the longest iteration of the event loop, and the longest garbage collection."""

    def __init__(self):
        self.stall_s = self.collector_s = self.innocent_s = self._collecting_since = 0.0

    def on_collection(self, phase, _details):
        if phase == "start":
            self._collecting_since = time.thread_time()
        else:
            self.collector_s = max(self.collector_s, time.thread_time() - self._collecting_since)

    async def watch(self):
        while True:
            before = time.thread_time()
            await asyncio.sleep(0.001)
            self.stall_s = max(self.stall_s, time.thread_time() - before)

    async def keep_submitting(self, node):
        while True:
            before = time.process_time()
            run = await node.submit(INNOCENT)
            await node.runs.until_at_rest(run["id"], 60)
            self.innocent_s = max(self.innocent_s, time.process_time() - before)
            await asyncio.sleep(0.1)


def document(composition, more=""):
    variables = '<variables><variable name="all"/></variables>'
    return f'<dscl name="burst">{variables}{more}<composition>{composition}</composition></dscl>'


def loop(count, body, more=""):
    return f'<loop over="range({count})" as="i" concurrency="{count}" {more}>{body}</loop>'


async def until(condition):
    while not condition():
        await asyncio.sleep(0.05)


async def submit(node, composition, more=""):
    run = await node.submit(document(composition, more))
    return node.runs.live[run["id"]]


async def waiting_turns(node, count, wait):
    """Start a loop, and return its run once all of its turns wait."""
    run = await submit(node, loop(count, wait))
    await until(lambda: run.tracker.waits.total() == count)
    return run


async def timers(open_node, count):
    """Turns start, wait for a second, and end."""
    async with open_node() as node:
        await node.runs.settled(await submit(node, loop(count, '<wait for="1s"/>')))


async def calls(open_node, count):
    """Each turn calls a service, and the loop collects the results."""
    body = """<invoke service="echo" operation="echo"><parameter name="n" variable="i"/>
        <result variable="one"/></invoke>"""
    async with open_node() as node:
        run = await submit(node, loop(count, body, 'collect="one" into="all"'))
        await node.runs.settled(run)
        assert len(run.variables.get("all")) == count


async def cancelling(open_node, count):
    """A run is cancelled while all of its turns wait."""
    async with open_node() as node:
        run = await waiting_turns(node, count, '<wait for="1h"/>')
        async with node.runs.hold(run.id) as held:
            await node.runs.cancel(held)


async def stopping(open_node, count):
    """A run is stopped while all of its turns wait, and is then resumed."""
    async with open_node() as node:
        run = await waiting_turns(node, count, '<wait for="1h"/>')
        async with node.runs.hold(run.id) as held:
            held.stop()
        await node.runs.settled(run)
        async with node.runs.hold(run.id) as run:
            node.runs.continue_run(run)
        await until(lambda: run.tracker.waits.total() == count)


async def restarting(open_node, count):
    """The server stops while all turns wait. The next resumes them, and then parks the run."""
    async with open_node() as node:
        run_id = (await waiting_turns(node, count, '<wait for="1h"/>')).id
    async with open_node() as node:
        await node.runs.wake(run_id)
        await until(lambda: run_id not in node.runs.live)


async def children(open_node, count):
    """One request starts child runs, which are parked, and then fall due together."""
    workflow = '<workflow name="child"><composition><wait for="1h"/></composition></workflow>'
    pipeline = '<pipeline from="in"><start workflow="child" key="n"/></pipeline>'
    async with open_node() as node:
        await submit(node, pipeline, workflow)
        await node.streams.publish("in", b"".join(b'{"n":%d}\n' % n for n in range(count)))
        await until_runs(node, "waiting", count)
    async with open_node(ahead_s=7200) as node:
        await until_runs(node, "finished", count)


async def until_runs(node, state, count):
    while (await node.engine.store.count_runs_by_state()).get(state, 0) < count:
        await asyncio.sleep(0.5)


CASES = {
    case.__name__: case for case in (timers, calls, cancelling, stopping, restarting, children)
}
ECHO = headrace.Service("echo")


@ECHO.operation
async def echo(n):
    return n


async def measure(case, count, folder):
    meter = Meter()

    @asynccontextmanager
    async def open_node(ahead_s=0):
        async with headrace.embed(
            folder, {"echo": ECHO}, now=lambda: time.time() + ahead_s
        ) as node:
            watching = asyncio.create_task(meter.watch())
            submitting = asyncio.create_task(meter.keep_submitting(node))
            yield node
            submitting.cancel()
        watching.cancel()

    gc.callbacks.append(meter.on_collection)
    began = time.process_time()
    await case(open_node, count)
    cpu_s = time.process_time() - began
    gc.callbacks.remove(meter.on_collection)
    longest = meter.stall_s, meter.collector_s, meter.innocent_s
    cells = " | ".join(f"{1000 * seconds:.0f} ms" for seconds in longest)
    print(f"| {case.__name__} | {cells} | {cpu_s:.1f} s |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", choices=CASES)
    parser.add_argument("--count", type=int, default=100_000)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        uvloop.run(measure(timers, 10, Path(folder)))  # Imports are a part of start-up.
    daemon.set_up()
    print("| Case | Longest stall | Collector | Innocent run | CPU time |")
    print("| --- | --- | --- | --- | --- |")
    for name in arguments.cases or CASES:
        with tempfile.TemporaryDirectory() as folder:
            uvloop.run(measure(CASES[name], arguments.count, Path(folder)))


if __name__ == "__main__":
    main()
