"""Abuse a server in one way after another, and show that only the abuser is harmed.

    python benchmarks/abuse.py [CASE...]

Each case has a server of its own, with an innocent pipeline and an innocent workflow that get work
at a steady rate. The server is killed if its processes together pass 1 GiB, as in a container. A
case passes if the innocent lose nothing, their 99th percentile is under 250 ms, the abuser gets the
answer that it is due, and SIGTERM then ends the server. The exit status is 1 if any case fails.

The abuses are in abuses/. They run in a process of their own, so as not to delay the measuring.
$HEADRACE_COMMAND names another build to measure. Linux only.
"""

import asyncio
import contextlib
import itertools
import json
import math
import os
import socket
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import aiohttp
import psutil
import uvloop
from abuses import gather_cases
from abuses.kit import TOKEN, document

import headrace

HERE = Path(__file__).resolve().parent
COMMAND = os.environ.get("HEADRACE_COMMAND") or Path(sys.executable).with_name("headrace")
MEMORY_MAX_MIB = 1024
P99_MAX_S = 0.25
PERIOD_S = 0.04
"""The innocent each get work this often, whether or not their earlier work is done."""
MEASURED_MIN_S = 4
ABUSE_MAX_S = 60
PATIENCE_S = 10
"""Work that is not done this long after the abuse has ended is lost."""
FAILURES = (aiohttp.ClientError, headrace.ApiError, OSError)

PIPELINE = document(
    "innocent-pipeline",
    """<pipeline from="readings" to="converted">
         <filter where="celsius > 0"/><derive name="fahrenheit">celsius * 2 + 32</derive>
       </pipeline>""",
)
WORKFLOW = document(
    "innocent-workflow",
    """<invoke service="s" operation="one">
         <parameter name="v" variable="n"/><result variable="reply"/>
       </invoke>
       <assign variable="n">reply.w + 1</assign>""",
    '<variables><variable name="n"/><variable name="reply"/></variables>',
)


class Container:
    """A server whose processes are all killed when their memory together passes the limit."""

    def __init__(self, folder, options, env):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        self.url = f"http://127.0.0.1:{port}"
        self.peak_mib = 0
        self.was_killed = False
        self._family = set()
        command = [COMMAND, "serve", f"--data={folder}/data", f"--port={port}"]
        command += [f"--memory={MEMORY_MAX_MIB}", *options]
        self._process = psutil.Popen(
            command,
            cwd=folder,
            env=os.environ | env | {"HEADRACE_TOKEN": TOKEN, "XDG_STATE_HOME": folder},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        threading.Thread(target=self._watch, daemon=True).start()

    @property
    def is_alive(self):
        return self._process.poll() is None

    def _watch(self):
        for tick in itertools.count():
            if not self.is_alive:
                return
            if tick % 5 == 0:  # Finding the children costs more than measuring them.
                with contextlib.suppress(psutil.NoSuchProcess):
                    self._family = {self._process, *self._process.children(recursive=True)}
            self.peak_mib = max(self.peak_mib, sum(map(private_bytes, self._family)) >> 20)
            if self.peak_mib > MEMORY_MAX_MIB:
                self.was_killed = True
                self.kill()
            time.sleep(0.02)

    async def terminate(self):
        """Send SIGTERM, and return whether that ends the server."""
        with contextlib.suppress(psutil.NoSuchProcess):
            self._process.terminate()
        return await until(lambda: not self.is_alive, PATIENCE_S)

    def kill(self):
        for process in {self._process, *self._family}:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


def private_bytes(process):
    """Return resident memory less the pages of files, which a container drops before it kills."""
    try:
        memory = process.memory_info()
    except psutil.NoSuchProcess:
        return 0
    return memory.rss - memory.shared


class Innocent:
    """Work that is due at a steady rate. Its latency counts from when it was due."""

    def __init__(self):
        self.due = []
        self.done = {}
        self.wrong = 0

    async def keep_sending(self):
        began = time.monotonic()
        sending = set()
        while True:
            number = len(self.due)
            due = began + number * PERIOD_S
            await asyncio.sleep(due - time.monotonic())
            self.due.append(due)
            task = asyncio.create_task(self._try(number))
            sending.add(task)
            task.add_done_callback(sending.discard)

    async def _try(self, number):
        with contextlib.suppress(*FAILURES):  # It is then never done, and counts as lost.
            await self.send(number)

    def finish(self, number, is_right):
        if number in self.done or not is_right:
            self.wrong += 1
        self.done.setdefault(number, time.monotonic())

    @property
    def lost(self):
        """How much was refused, never came out, came out wrong, or came out twice."""
        return len(self.due) - len(self.done) + self.wrong

    def p99_s(self, since):
        latencies = sorted(
            self.done.get(number, math.inf) - due
            for number, due in enumerate(self.due)
            if due >= since
        )
        return latencies[math.ceil(len(latencies) * 0.99) - 1]


class InnocentPipeline(Innocent):
    """From publishing an event until a reader has the pipeline's row for it."""

    def __init__(self, client):
        super().__init__()
        self._client = client

    async def send(self, number):
        await self._client.publish("readings", {"number": number, "celsius": number + 1})

    async def follow(self):
        with contextlib.suppress(*FAILURES):
            async for row in self._client.tail("converted", follow=True):
                self.finish(row["number"], row["fahrenheit"] == row["number"] * 2 + 34)


class InnocentWorkflow(Innocent):
    """From submitting a run until it has finished."""

    def __init__(self, client):
        super().__init__()
        self._client = client

    async def send(self, number):
        run = await self._client.submit(WORKFLOW, {"n": number}, wait="5m")
        self.finish(number, run["state"] == "finished" and run["variables"]["n"] == number + 1)


async def until(is_true, seconds):
    end = time.monotonic() + seconds
    while not is_true() and time.monotonic() < end:
        await asyncio.sleep(0.02)
    return bool(is_true())


async def apply_once_up(client, server):
    while True:
        try:
            return await client.apply("innocent-pipeline", PIPELINE)
        except aiohttp.ClientConnectorError:
            assert server.is_alive, "the server did not start"
            await asyncio.sleep(0.05)


@contextlib.asynccontextmanager
async def hosted_service(client):
    """Host the service beside the server, and outside its limit on memory."""
    env = os.environ | {"HEADRACE_TOKEN": TOKEN, "HEADRACE_URL": client.url}
    command = [COMMAND, "host", "abuses.kit:service"]
    with subprocess.Popen(command, cwd=HERE, env=env, stderr=subprocess.DEVNULL) as host:
        try:
            while not (await client.request("GET", "services"))["endpoints"]:
                assert host.poll() is None, "the service did not start"
                await asyncio.sleep(0.05)
            yield
        finally:
            host.kill()


async def run_abuse(name, server, folder):
    """Return whether the abuser got what it is due, and what it got."""
    command = [sys.executable, "-m", "abuses", name, server.url, f"{folder}/data"]
    with subprocess.Popen(command, cwd=HERE, stdout=subprocess.PIPE) as abuser:
        if not await until(lambda: abuser.poll() is not None, ABUSE_MAX_S):
            abuser.kill()
            return False, f"no answer in {ABUSE_MAX_S} s"
        return json.loads(abuser.stdout.read() or '[false, "the abuser crashed"]')


async def measure(name, server, folder):
    """Run one case, print its row, and return whether it has passed."""
    async with (
        headrace.Client(server.url, TOKEN) as publisher,
        headrace.Client(server.url, TOKEN) as submitter,
        contextlib.AsyncExitStack() as stack,
    ):
        await apply_once_up(publisher, server)
        await stack.enter_async_context(hosted_service(submitter))
        pipeline = InnocentPipeline(publisher)
        innocents = pipeline, InnocentWorkflow(submitter)
        following = asyncio.create_task(pipeline.follow())
        senders = [asyncio.create_task(each.keep_sending()) for each in innocents]
        is_warm = await until(lambda: all(len(each.done) > 10 for each in innocents), PATIENCE_S)
        assert is_warm, "the innocent do not work even before the abuse"

        began = time.monotonic()
        is_answered, answer = await run_abuse(name, server, folder)
        await asyncio.sleep(max(began + MEASURED_MIN_S - time.monotonic(), 2 * PERIOD_S))
        for sender in senders:
            sender.cancel()
        await until(
            lambda: not server.is_alive or not any(each.lost for each in innocents), PATIENCE_S
        )
        following.cancel()

    lost = sum(each.lost for each in innocents)
    p99s = [each.p99_s(began) for each in innocents]
    checks = {
        "killed for memory" if server.was_killed else "died": server.is_alive,
        "lost work": not lost,
        "slow": max(p99s) < P99_MAX_S,
        "wrong answer": is_answered,
        "outlived SIGTERM": await server.terminate(),
    }
    faults = ", ".join(fault for fault, is_met in checks.items() if not is_met)
    row(
        f"`{name}`",
        f"{lost} of {sum(len(each.due) for each in innocents)}",
        *(f"{p99_s * 1000:,.0f}" for p99_s in p99s),
        server.peak_mib,
        " ".join(answer.replace("|", "/").split())[:160],
        f"**{faults}**" if faults else "passed",
    )
    return not faults


def row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def main(names):
    cases = gather_cases()
    if unknown := set(names) - set(cases):
        sys.exit(f"no case is named {', '.join(sorted(unknown))}; there are {', '.join(cases)}")
    titles = "Abuse", "Lost", "Pipeline p99, ms", "Workflow p99, ms", "Peak MiB", "The abuser got"
    print()
    row(*titles, "Result")
    row(*["---"] * (len(titles) + 1))
    passed = []
    for name in names or cases:
        with tempfile.TemporaryDirectory() as folder:
            # A case may prepare the folder, and give the server further environment variables.
            env = getattr(cases[name], "prepare", lambda _: {})(Path(folder))
            server = Container(folder, getattr(cases[name], "server_options", ()), env)
            try:
                passed.append(uvloop.run(measure(name, server, folder)))
            finally:
                server.kill()
    sys.exit(not all(passed))


if __name__ == "__main__":
    main(sys.argv[1:])
