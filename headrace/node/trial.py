"""`headrace try`: runs a document on a replay of stored events, with no effect on anything.

A trial opens a second runtime in a scratch folder, and replays the server's streams into it. Its
broker can reach only mocks, it sends no notices, and its child runs are counted but not started.
"""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, cast

from headrace import mocking
from headrace.node.errors import NoRoomError, RequestError
from headrace.node.node import Node
from headrace.node.validation import conformed
from headrace.runtime import Runtime, RuntimeOptions, open_runtime
from headrace.schemas.alerts import AlertEvent
from headrace.schemas.documents import TrialResult
from headrace_broker.broker import Broker
from headrace_broker.memory.budget import MemoryBudget
from headrace_dscl.elements.activities import CreateService, Invoke
from headrace_dscl.elements.stages import InvokeStage
from headrace_dscl.network import Network
from headrace_engine.engine import EngineOptions
from headrace_engine.inputs import Inputs
from headrace_engine.rows import event_json
from headrace_engine.runtime.declarations import may_read
from headrace_engine.runtime.scheduler import Scheduler
from headrace_engine.runtime.stream_ends import end_streams
from headrace_engine.stages import ALERTS, BUILT_IN, DEAD_LETTERS
from headrace_engine.storage.directory import scratch_folder
from headrace_engine.storage.sqlite import SqliteStore
from headrace_engine.streaming.replay import Replayer, replay
from headrace_engine.tasks import task_group
from headrace_engine.workflow.lifecycle import State
from headrace_engine.workflow.run import Run
from headrace_engine.workflow.view import view

LIMIT_S = 600.0
_POLL_S = 0.2


async def try_out(
    node: Node,
    network: Network,
    values: Mapping[str, Any],
    since_s: float | None,
    mocks: Sequence[str],
    limit: int,
) -> TrialResult:
    """Run a trial, and report what it did, with up to `limit` of its alerts."""
    given = conformed(network, values)
    broker = _mocked_broker(network, mocks, node.engine.memory)
    async with node.trying:
        streams = _streams_to_replay(node, network)
        inputs = Inputs(replayed=streams)
        options = RuntimeOptions(
            engine=EngineOptions(
                now=node.engine.now,
                inputs=inputs,
                tables=node.engine.tables,
                spill_space=node.engine.spill_space,
            ),
            query_limits=node.config.query,
            sends_notices=False,
        )
        with scratch_folder(node.directory) as folder:
            async with open_runtime(SqliteStore(folder), broker, options) as runtime:
                runtime.catalog.copy_definitions(node.catalog)
                scheduler = runtime.scheduler
                starts = Counter[str]()
                scheduler.hold_back_children()
                scheduler.new_children.add(lambda child: starts.update([child.network.name]))
                run = scheduler.create(network, given, start=False)
                replayers = [await _replayer(node, runtime, name, since_s) for name in streams]
                await _execute(node, scheduler, run, replayers)
                events = {name: runtime.engine.log[name].head.end_offset for name in streams}
                return await _report(run, limit, events, starts)


def _mocked_broker(network: Network, mocks: Sequence[str], memory: MemoryBudget) -> Broker:
    """Return a broker that reaches only these mocks, or refuse a document that needs more."""
    broker = Broker(allows=lambda url: False, memory=memory)
    mocked = mocking.services(mocks)
    for name, service in mocked.items():
        broker.provide(name, service)
    reached = network.reach(network.document.composition, started=False)
    called = {
        part.service for part in reached if isinstance(part, Invoke | CreateService | InvokeStage)
    }
    if missing := called - {"", *mocked}:
        raise RequestError(
            f"a trial calls no service, and the document calls {min(missing)!r};"
            " mock it, or try the later stages on a stream that is stored"
        )
    return broker


def _streams_to_replay(node: Node, network: Network) -> list[str]:
    """Return the streams that the document reads, and does not itself write."""
    stored = node.engine.heads.values.keys()
    read = {name for pipeline in network.pipelines for name in pipeline.streams_read()}
    read -= {*node.engine.tables, *network.views}
    written = {*network.output_streams.get(network.document.composition.id, ()), *BUILT_IN}
    if unknown := read - written - stored:
        raise RequestError(f"the stream {min(unknown)!r} has no past to try it on")
    if network.queries_warehouse:
        # A stream that is replayed in vain costs no more than time.
        views = node.catalog.views().values()
        text = " ".join([network.source.decode(errors="replace"), *views])
        read |= {name for name in stored if may_read(text, name)}
    return sorted(read - written)


async def _replayer(node: Node, trial: Runtime, name: str, since_s: float | None) -> Replayer:
    source = node.engine.log[name]
    since_us = (node.engine.now() - since_s) * 1e6 if since_s else 0
    start = await source.offset_for_time(since_us)
    stop = source.head.end_offset
    events = (table async for _, table in source.scan(start, stop))
    return Replayer(events, stop - start, trial.engine.log[name])


async def _execute(node: Node, scheduler: Scheduler, run: Run, replayers: list[Replayer]) -> None:
    """Execute the run until it is at rest. A trial does not wait, so a run that only waits is stopped."""

    async def feed() -> None:
        await replay(run, replayers)
        await end_streams(run, set, set)

    scheduler.pin(run)
    scheduler.launch(run, "start")
    async with task_group() as tasks:
        feeding = tasks.create_task(feed())
        deadline = asyncio.get_running_loop().time() + LIMIT_S
        while not await scheduler.until_at_rest(run.id, _POLL_S):
            _check_limits(node, deadline)
            only_waits = run.tracker.idle_until() and not run.tracker.pipelines
            if (node.closing.halted or only_waits) and run.state is State.RUNNING:
                run.stop()
        feeding.cancel()


def _check_limits(node: Node, deadline: float) -> None:
    if node.engine.disk_is_low():
        raise NoRoomError("the disk has no room for a copy of those events; try fewer, with since")
    if asyncio.get_running_loop().time() > deadline:
        raise RequestError(f"the trial took over {LIMIT_S:.0f} s; try fewer events, with since")


async def _report(
    run: Run, limit: int, events: dict[str, int], starts: dict[str, int]
) -> TrialResult:
    alerts, counts = await _read_alerts(run, limit)
    activities = view(run)["activities"]
    absent = {name for activity in activities for name in activity.get("absent_columns", ())}
    dead_letters = run.engine.log[DEAD_LETTERS]
    first_reason = None
    if dead_letters.head.end_offset:
        first_reason = (await dead_letters.read(0, 1))["reason"][0].as_py()
    return {
        "alerts": alerts,
        "rules": [
            {"name": name, "fired": count["firing"], "resolved": count["resolved"]}
            for name, count in counts.items()
        ],
        "absent_columns": sorted(absent),
        "dead_letters": dead_letters.head.end_offset,
        "first_dead_letter": first_reason,
        "error": _error(run),
        "events": events,
        "starts": starts,
    }


async def _read_alerts(run: Run, limit: int) -> tuple[list[AlertEvent], dict[str, Counter[str]]]:
    """Return the first alert events, and the number of events of each state for each rule."""
    stream = run.engine.log[ALERTS]
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for stage in sorted(run.network.alerts):  # A rule that never fires is listed too.
        counts[getattr(run.network.steps[stage], "name", stage)] = Counter()
    alerts: list[AlertEvent] = []
    offset = 0
    while offset < stream.head.end_offset:
        table = await stream.read(offset)
        offset += len(table)
        for row in table.group_by(["name", "state"]).aggregate([([], "count_all")]).to_pylist():
            counts[row["name"]][row["state"]] += row["count_all"]
        wanted = table.slice(0, limit - len(alerts))
        alerts += cast(list[AlertEvent], await run.engine.work(event_json.records, wanted))
    return alerts, counts


def _error(run: Run) -> str | None:
    if run.fault:
        return f"{run.fault.activity}: {run.fault}"
    if run.state is State.STOPPED:
        return "it came to a <wait>, and a trial does not wait"
    return None
