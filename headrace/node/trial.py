"""Trying a document on the stored past, in an engine of its own that can reach nothing."""

import asyncio
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import closing
from typing import Any

from headrace import mocking
from headrace.job.endings import end_streams
from headrace.language import VOCABULARY
from headrace.node.errors import NoRoomError, RequestError
from headrace.node.node import Node, conformed
from headrace_broker.broker import Broker
from headrace_dscl.network import Network
from headrace_engine.engine import Engine
from headrace_engine.rows import jsonrows
from headrace_engine.stages import ALERTS, BUILT_IN, DEAD_LETTERS
from headrace_engine.storage.directory import scratch_folder
from headrace_engine.storage.keys import Owner
from headrace_engine.storage.sqlite import SqliteStore
from headrace_engine.streaming.replay import Replayer, replay
from headrace_engine.tasks import task_group
from headrace_engine.workflow.alerting import Retirement
from headrace_engine.workflow.run import Run
from headrace_engine.workflow.view import view
from headrace_services.warehouse.warehouse import Warehouse

LIMIT_S = 600.0
_LOOK_S = 0.2


class _Nobody:
    def retire(self, which: Retirement) -> None:
        """A trial's alerts have gone nowhere."""

    def notify(self, event: dict[str, Any], document: str, destinations: Sequence[str]) -> None:
        """Nor do its notices."""


async def try_out(
    node: Node,
    network: Network,
    values: Mapping[str, Any],
    since_s: float | None,
    mocks: Sequence[str],
    limit: int,
) -> dict[str, Any]:
    broker, given = Broker(), conformed(network, values)
    broker.allows = lambda url: False
    for name, service in (mocked := mocking.services(mocks)).items():
        broker.provide(name, service)
    reached = network.reach(network.document.composition, started=False)
    for name in sorted({getattr(part, "service", "") for part in reached} - {"", *mocked}):
        raise RequestError(
            f"a trial calls no service, and the document calls {name!r}; mock it, or try the later stages on a stream that is stored"
        )
    async with node.trying:
        with scratch_folder(node.directory) as folder:
            store = SqliteStore(folder)
            async with Engine.open(store, broker, VOCABULARY, node.engine.now) as engine:
                starts = Counter[str]()
                engine.replaying, engine.tables, engine.alert_manager = (
                    True,
                    node.engine.tables,
                    _Nobody(),
                )
                engine.start = lambda child: starts.update([child.network.name])
                run = engine.create(network, given)
                with closing(
                    Warehouse(engine, await engine.load_tree(Owner.WAREHOUSE), node.config.query)
                ) as warehouse:
                    warehouse.adopt(node.warehouse)
                    engine.warehouse = warehouse
                    replayers = await _replayers(node, run, since_s)
                    warehouse.expected = [replayer.target.name for replayer in replayers]
                    await _carry_out(node, run, replayers)
                events = {replayer.target.name: replayer.target.head.size for replayer in replayers}
                return await _report(run, limit) | {"events": events, "starts": starts}


async def _replayers(node: Node, run: Run, since_s: float | None) -> list[Replayer]:
    """For each stream that it reads and does not itself write."""
    network, log = run.network, node.engine.log
    read = {name for pipeline in network.pipelines for name in pipeline.streams_read()}
    read -= {*node.engine.tables, *network.views}
    written = {*network.feeds.get(network.document.composition.id, ()), *BUILT_IN}
    for name in sorted(read - written - node.engine.heads.values.keys()):
        raise RequestError(f"the stream {name!r} has no past to try it on")
    if network.asks:
        # Only a worker parses SQL. A stream that is dealt out in vain costs no more than time.
        text = " ".join(
            [network.source.decode(errors="replace"), *node.warehouse.defined().views.values()]
        )
        names = node.engine.heads.values
        read |= {n for n in names if re.search(rf"(?i)(?<!\w){re.escape(n)}(?!\w)", text)}
    since_us = (node.engine.now() - since_s) * 1e6 if since_s else 0
    replayers = []
    for name in sorted(read - written):
        start = await log[name].first_since(since_us)
        stop = log[name].head.size
        events = (table async for _, table in log[name].scan(start, stop))
        replayers.append(Replayer(events, stop - start, run.engine.log[name]))
    return replayers


async def _carry_out(node: Node, run: Run, replayers: list[Replayer]) -> None:
    async def deal() -> None:
        await replay(run, replayers)
        await end_streams(run, set, set)

    async with task_group() as tasks:
        dealing, going = tasks.create_task(deal()), tasks.create_task(run.go())
        deadline = asyncio.get_running_loop().time() + LIMIT_S
        while (await asyncio.wait([going], timeout=_LOOK_S))[1]:
            if node.engine.disk_is_low():
                raise NoRoomError(
                    "the disk has no room for a copy of those events; try fewer, with since"
                )
            if asyncio.get_running_loop().time() > deadline:
                raise RequestError(
                    f"the trial took over {LIMIT_S:.0f} s; try fewer events, with since"
                )
            if node.closing.halted or (run.idle_until() and not run.drivers):
                run.stop()
                await going
        dealing.cancel()


async def _report(run: Run, limit: int) -> dict[str, Any]:
    engine, listed, offset = run.engine, list[dict[str, Any]](), 0
    stream, letters = engine.log[ALERTS], engine.log[DEAD_LETTERS]
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for name in sorted(run.network.alerts):
        counts[getattr(run.network.steps[name], "name", name)].update()
    while offset < stream.head.size:
        offset += len(table := await stream.read(offset))
        for row in table.group_by(["name", "state"]).aggregate([([], "count_all")]).to_pylist():
            counts[row["name"]][row["state"]] += row["count_all"]
        listed += await engine.work(jsonrows.records, table.slice(0, limit - len(listed)))
    stopped = "it came to a <wait>, and a trial does not wait" if run.state == "stopped" else None
    return {
        "alerts": listed,
        "rules": [
            {"name": n, "fired": c["firing"], "resolved": c["resolved"]} for n, c in counts.items()
        ],
        "absent_columns": sorted(
            {n for a in view(run)["activities"] for n in a.get("absent_columns", ())}
        ),
        "dead_letters": letters.head.size,
        "first_dead_letter": (await letters.read(0, 1))["reason"][0].as_py()
        if letters.head.size
        else None,
        "error": f"{run.fault.activity}: {run.fault}" if run.fault else stopped,
    }
