"""`headrace run` in this process: real files and a real store, scripted services, virtual time."""

import asyncio
import inspect
import json
import tempfile
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

import headrace
from headrace.cli.job import options
from headrace.cli.job.job import open_job
from headrace.language import VOCABULARY
from headrace_broker.broker import Broker
from headrace_broker.calls import Endpoint
from headrace_broker.endpoint_state import EndpointState
from headrace_dscl.network import Network
from headrace_engine.storage.sqlite import SqliteStore
from headrace_engine.virtual_time import VirtualTimeLoop
from headrace_engine.workflow.view import view

EPOCH = 1_800_000_000.0


def document(composition, variables="", more=""):
    """`variables` is like "i:int=0 answer"."""
    declared = ""
    for word in variables.split():
        name, _, typed = word.partition(":")
        kind, _, value = typed.partition("=")
        initial = f'<value type="{kind}">{value}</value>' if kind else ""
        declared += f'<variable name="{name}">{initial}</variable>'
    return f"<dscl><variables>{declared}</variables>{more}<composition>{composition}</composition></dscl>"


def compiled(text):
    return Network(text.encode(), "test.xml", VOCABULARY)


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()]


class CrashError(Exception):
    """Stands for the death of the process."""


class MortalStore(SqliteStore):
    """A store that crashes once `commits_left` more commits have succeeded, or `is_doomed()`."""

    commits_left = None
    is_doomed = None

    async def commit(self, changes):
        if self.commits_left == 0 or (self.is_doomed and self.is_doomed()):
            raise CrashError
        if self.commits_left:
            self.commits_left -= 1
        await super().commit(changes)


@dataclass
class Call:
    """One call that a scripted endpoint has received. `at` is the event loop's time."""

    service: str
    endpoint: str
    operation: str
    key: str
    body: dict
    at: float
    verb: str


class Scripted(Endpoint):
    """An endpoint that records each call in `world.calls`, and lets a function answer it."""

    def __init__(self, world, service, address, answer):
        self.world, self.service, self.address, self.answer = world, service, address, answer

    async def send(self, request, instance):
        body = dict(request.parameters)
        if request.rows:
            body["rows"] = json.loads(await request.rows.json())
        now = asyncio.get_running_loop().time()
        call = Call(
            self.service, self.address, request.operation, request.key, body, now, request.verb
        )
        self.world.calls.append(call)
        result = self.answer(call)
        return await result if inspect.isawaitable(result) else result


class World:
    """Runs a document as `headrace run` does, in a folder of its own.

    Each `run` has a new event loop and the same data directory, so it resumes as a new process
    would. Virtual time goes on from where the last run ended.
    """

    def __init__(self, parent):
        self.folder = Path(tempfile.mkdtemp(dir=parent))
        self.calls, self.elapsed = [], 0.0
        self._scripts, self.inputs = [], {}

    def serve(self, service, answer, address=None):
        """Add an endpoint. `answer` gets a `Call`, and gives the result or raises."""
        self._scripts.append((service, answer, address or f"{service}-{len(self._scripts)}"))

    def feed(self, stream, content, name="in.jsonl"):
        if isinstance(content, list):
            content = "".join((r if isinstance(r, str) else json.dumps(r)) + "\n" for r in content)
        path = self.folder / f"{stream}-{name}"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        self.inputs[stream] = path

    def now(self):
        return EPOCH + asyncio.get_running_loop().time()

    def rows(self, stream):
        return read_lines(self.folder / f"{stream}.jsonl")

    @property
    def operations(self):
        return [call.operation for call in self.calls]

    def run(self, text, *, crash_after=None, crash_when=None, beside=None, outputs=(), **given):
        """Run or resume, and give the run object. `beside` is a coroutine function of the job.

        It crashes after `crash_after` commits, or at the first commit for which `crash_when()` holds.
        """
        network = compiled(text)
        written = network.output_streams.get(network.document.composition.id, set()) | {
            "dead_letters"
        }
        outputs = [
            *outputs,
            *(f"{name}={self.folder}/{name}.jsonl" for name in written if self.inputs),
        ]
        inputs = [f"{stream}={path}" for stream, path in self.inputs.items()]
        # The plan only needs to see that each service is there.
        services = [f"{name}=http://127.0.0.1" for name, _, _ in self._scripts]
        plan = options.plan(network, inputs=inputs, outputs=outputs, services=services, **given)
        with asyncio.Runner(loop_factory=lambda: VirtualTimeLoop(self.elapsed)) as runner:
            try:
                return runner.run(self._go(plan, crash_after, crash_when, beside))
            finally:
                self.elapsed = runner.get_loop().time()

    async def _go(self, plan, crash_after, crash_when, beside):
        store, broker = MortalStore(self.folder / "data"), Broker()
        store.commits_left = crash_after
        store.is_doomed = crash_when
        for service, answer, address in self._scripts:
            endpoint = Scripted(self, service, address, answer)
            broker.registry.add(service, EndpointState(endpoint.address, endpoint))
        async with open_job(store, broker, plan, self.now) as job:
            self.job = job
            await asyncio.gather(job.go(), *([beside(job)] if beside else []))
        return view(job.run)

    def run_crashing(self, text, crashes, **given):
        """Crash after each of those numbers of commits in turn, then run to the end."""
        for commits in crashes:
            try:
                return self.run(text, crash_after=commits, **given)
            except CrashError:
                pass
        return self.run(text, **given)


def activity(run, name):
    return next(found for found in run["activities"] if found["id"] == name)


def assert_accounted_for(run):
    stages = [found["rows"] for found in run["activities"] if "rows" in found]
    assert stages
    for rows in stages:
        assert (
            rows["in"] + rows["added"]
            == rows["out"] + rows["removed"] + rows["dead_lettered"] + rows["in_flight"]
        )


def assert_keys_name_bodies(calls):
    bodies = {}
    for call in calls:
        assert bodies.setdefault(call.key, (call.service, call.body)) == (call.service, call.body)


def open_node(folder, start, services=None, **settings):
    """Return a context manager that runs a node whose clock is set to `start`.

    The clock follows the event loop's, so mark the test `virtual_time`. This is no fixture, because
    pytest-asyncio runs a fixture in another task, and a node that fails must interrupt the test.
    """
    loop = asyncio.get_running_loop()
    origin = datetime.fromisoformat(start).timestamp() - loop.time()
    return headrace.embed(
        folder / "data", services, headrace.Settings(**settings), now=lambda: origin + loop.time()
    )


def live(folder, start, scenario, services=None, **settings):
    """Run `scenario(node)` on a new event loop in virtual time, as one life of a process."""

    async def main():
        async with open_node(folder, start, services, **settings) as node:
            return await scenario(node)

    return asyncio.run(main(), loop_factory=VirtualTimeLoop)
