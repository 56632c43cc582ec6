"""Random documents under random faults, in virtual time, against promises 1 to 8.

`SEEDS=100-999 pytest tests/hardening/test_simulation.py` runs others. A test's name has its seed.
"""

import asyncio
import json
import random
from collections import Counter, defaultdict
from contextlib import suppress

import pytest

import headrace
from headrace.node.errors import NoRoomError
from headrace_broker.endpoint_state import EndpointState
from headrace_broker.faults import NeverSentError, broken, failed
from headrace_dscl.errors import DocumentError
from headrace_engine.workflow.lifecycle import ConflictError
from support.faults import (
    FailingStore,
    compact_early,
    read_events,
    run_lives,
    seeds,
    set_disk_low,
    skim_early,
)
from support.generating import Flow, Pipe, Saga, is_refused
from support.world import (
    EPOCH,
    Scripted,
    assert_accounted_for,
    assert_keys_name_bodies,
    document,
)

LIVES = 12
BODY = 10
"""How many events are published at a time."""


class Simulation:
    """Three generated documents, the flaky service that they call, and the checks at the end."""

    def __init__(self, seed, folder):
        self.rng, self.folder = random.Random(seed), folder
        self.flow, self.pipe = Flow(self.rng), Pipe(self.rng)
        self.saga = Saga(self.rng)
        self.applied = {}
        """By key, the call that the service has applied. A repeat of the key applies nothing."""
        self.under_way = {}
        """By key, the time until which the service answers a repeat with 409."""
        self.lost = Counter()
        self.calls, self.answered = [], Counter()
        self.runs, self.published, self.changes = {}, 0, 0
        self.skew_s, self.is_calm, self.dead = 0.0, False, set()
        self.lines_read = []

    def now(self):
        return EPOCH + self.skew_s + asyncio.get_running_loop().time()

    async def answer(self, call):
        luck = 1 if self.is_calm else self.rng.random()
        if call.endpoint in self.dead:
            raise NeverSentError("it is down")
        if luck < 0.1:
            raise failed("unavailable", "it is busy")
        if call.at < self.under_way.get(call.key, 0):
            raise failed("rejected", "the first is still under way", status=409)
        rows = call.body.get("rows", [call.body])
        if call.operation == "refuse" or (call.operation == "rows" and any(map(is_refused, rows))):
            refusal = failed("rejected", "not that one")
        else:
            refusal = None
            self.applied.setdefault(call.key, call)
        is_mute = call.operation == "charge" and call.body["n"] in self.saga.mute
        if is_mute or (luck < 0.3 and self.lost[call.key] < 3):
            self.lost[call.key] += 1
            if luck < 0.2:
                raise broken("it died in mid-call")
            self.under_way[call.key] = call.at + self.rng.choice([0, 3])
            await asyncio.sleep(60)
        await asyncio.sleep(luck * 0.1)
        if refusal:
            raise refusal
        if call.operation == "next":
            self.answered[call.key] += 1
            return call.body["n"] + 1
        if call.operation != "rows":
            return None
        done = [row | {"v": row["v"] + 1} for row in rows]
        return done if "rows" in call.body else done[0]

    def applied_to(self, operation):
        return [call for call in self.applied.values() if call.operation == operation]

    async def live(self, is_calm):
        self.is_calm = is_calm
        self.dead = {"one"}
        store = FailingStore(self.folder, self.rng)
        if not is_calm:
            store.fail_after(self.rng.randrange(self.rng.choice([4, 30])))
        async with headrace.embed(self.folder, now=self.now, store=store) as node:
            for name in "one", "two":
                node.engine.broker.registry.add(
                    "s", EndpointState(name, Scripted(self, "s", name, self.answer))
                )
            # Promise 1: what was acknowledged is there.
            assert (await self.stored_events(node))[: self.published] == self.pipe.events[
                : self.published
            ]
            for run in self.runs.values():
                await node.run(run)
            for _ in range(0 if self.is_calm else 12):
                await self.meddle(node)
                await self.feed(node, 1)
                await asyncio.sleep(self.rng.choice([0, 0.01, 0.3, 4]))
            if self.is_calm:
                await self.finish(node)
                await asyncio.sleep(
                    1
                )  # The compactor runs at least once, however soon the runs ended.

    async def stored_events(self, node):
        """Return the published events without their nulls, and check that each reads as it has before."""
        lines = [line async for part in node.streams.read("in") for line in part.splitlines()]
        assert lines[: len(self.lines_read)] == self.lines_read
        self.lines_read = lines
        events = map(json.loads, lines)
        return [{name: v for name, v in event.items() if v is not None} for event in events]

    async def feed(self, node, bodies):
        for name, made in ("flow", self.flow), ("pipe", self.pipe), ("saga", self.saga):
            if name not in self.runs:
                self.runs[name] = (await node.submit(made.text, key=name))["id"]
        for _ in range(bodies):
            if events := self.pipe.events[self.published : self.published + BODY]:
                with suppress(NoRoomError):
                    await node.streams.publish(
                        "in", "\n".join(map(json.dumps, events)).encode(), key=f"{self.published}"
                    )
                    self.published += len(events)

    async def meddle(self, node):
        rng, name = self.rng, self.rng.choice(["flow", "pipe", "saga"])
        what = rng.choice(["clock", "disk", "endpoints", "stop", "resume", "resume", "change"])
        with suppress(ConflictError):
            if what == "clock":
                self.skew_s += rng.uniform(-120, 600)
            elif what == "disk":
                set_disk_low(node, rng.random() < 0.5)
            elif what == "endpoints":
                self.dead = {*rng.sample(["one", "two"], rng.randint(0, 2))}
            elif what == "change" and name in self.runs:
                self.changes += 1
                text = getattr(self, name).text.replace(
                    'timeout="2s"', f'timeout="{2000 + self.changes}ms"'
                )
                if (await node.run(self.runs[name]))["state"] in ("running", "waiting"):
                    await node.command(self.runs[name], "stop")
                    await node.run(self.runs[name], 30)
                await node.change(self.runs[name], text, {})
                await node.command(self.runs[name], "resume")
            elif name in self.runs:
                await node.command(self.runs[name], what)

    async def rested(self, node, name):
        await node.run(self.runs[name], 3600)
        with suppress(ConflictError):
            await node.command(self.runs[name], "resume")
        return await node.run(self.runs[name], 3600)

    async def check_saga(self, node):
        assert (await self.rested(node, "saga"))["state"] == "finished"
        charges = {call.key for call in self.applied_to("charge")}
        refunds = [call.body for call in self.applied_to("refund")]
        assert len({refund["key"] for refund in refunds}) == len(refunds)
        sure = {refund["key"] for refund in refunds if refund["outcome"] == "succeeded"}
        unknown = {refund["key"] for refund in refunds if refund["outcome"] == "unknown"}
        assert sure <= charges <= sure | unknown
        assert {incident.key["call"] for incident in node.engine.incidents} == unknown

    async def finish(self, node):
        await self.feed(node, len(self.pipe.events))
        await node.streams.end("in")
        flow, pipe = await self.rested(node, "flow"), await self.rested(node, "pipe")

        # 6: one endpoint is dead, and the runs end all the same.
        assert (flow["state"], pipe["state"]) == (
            "failed" if self.flow.is_doomed else "finished",
            "finished",
        )
        # 1 and 2: each event is there once, and accounted for.
        assert await self.stored_events(node) == self.pipe.events
        assert_accounted_for(pipe)
        # 3: effects inside happen once, and a call keeps its key and its body.
        assert (
            sorted(d["record"]["id"] for d in await read_events(node, "dead_letters"))
            == self.pipe.dead
        )
        alerts = [
            (a["key"]["k"], a["state"])
            for a in await read_events(node, "alerts")
            if a["name"] == "high"
        ]
        assert alerts == self.pipe.alerts
        assert_keys_name_bodies(self.calls)
        keys = defaultdict(set)
        for call in (call for call in self.calls if call.operation == "next"):
            keys[call.body["name"], tuple(call.body["turn"]), call.body["n"]].add(call.key)
        assert {call: len(some) for call, some in keys.items()} == dict.fromkeys(self.flow.calls, 1)
        # 3, outside: no row is applied twice, and each charge that was applied is refunded.
        rows = Counter(
            row["id"]
            for call in self.applied_to("rows")
            for row in call.body.get("rows", [call.body])
        )
        assert set(rows.values()) <= {1}
        await self.check_saga(node)
        # 4: results are exact.
        out = await read_events(node, "out")
        assert {row["id"]: row["v"] for row in out} == {
            row["id"]: row["v"] for row in self.pipe.rows
        }
        assert len({(row["id"], row.get("revision")) for row in out}) == len(out)
        # 5: it went on from where it stood, so only a crash repeats a call that was answered.
        assert flow["variables"] == self.flow.variables
        assert max(self.answered.values(), default=0) <= 1 + LIVES
        # 7: a failure is explained.
        if self.flow.is_doomed:
            assert (flow["error"]["activity"], flow["error"]["endpoint"]) == ("doomed", "two")
            (cause, *_) = (await node.diagnoser.run(flow["id"]))["diagnoses"][0]["causes"]
            assert cause["explanation"] and cause["suggestion"]
        # 8: it is closed.
        assert self.folder.stat().st_mode & 0o077 == 0
        with pytest.raises(DocumentError, match="not allowed"):
            await node.submit(
                document('<invoke instance-GSH="http://127.0.0.1:1/x" operation="a"/>')
            )


@pytest.mark.parametrize("seed", seeds("1-16"))
def test_the_promises_hold(tmp_path, monkeypatch, seed):
    compact_early(monkeypatch, BODY)
    skim_early(monkeypatch)
    run_lives(Simulation(seed, tmp_path / "data"), seed, LIVES)
