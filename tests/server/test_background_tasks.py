"""A background loop that fails is reported and started again, and the others go on."""

import asyncio
import random
from itertools import pairwise

import pytest
from structlog.testing import capture_logs

import headrace
from headrace.node.retention import Retention
from headrace_engine.storage import StoreError
from headrace_engine.storage.sqlite import SqliteStore
from headrace_engine.storage.sqlite_tail_writer import TailWriter
from headrace_services.alerting.outbox import Outbox
from support.alerting import configured, rule
from support.catalog import publish
from support.faults import FailingStore, compact_early
from support.world import CrashError, document, open_node

pytestmark = pytest.mark.virtual_time


async def test_a_failing_task_is_reported_and_retried_while_the_others_go_on(tmp_path, monkeypatch):
    tries = []

    async def sweep(self):
        tries.append(asyncio.get_running_loop().time())
        if len(tries) <= 4:
            raise OSError("no luck")

    monkeypatch.setattr(Retention, "sweep", sweep)
    with capture_logs() as logs:
        async with open_node(tmp_path, "2026-03-01T00:00:55Z") as node:
            text = document("").replace("<dscl>", '<dscl name="d" schedule="* * * * *">')
            await node.apply("d", text)
            await asyncio.sleep(10)
            assert len(tries) == 4
            assert (await node.run("d"))["state"] == "finished"
            await asyncio.sleep(7)
            (alert,) = node.alerts.find("headrace.task-failed")

    assert alert.event.key == {"task": "retention"}
    assert "OSError: no luck" in alert.event.message
    assert [round(b - a, 1) for a, b in pairwise(tries[:6])] == [1, 2, 4, 8, 0.5]
    assert [log["task"] for log in logs if log["event"] == "task failed"] == ["retention"] * 4


async def test_a_parked_run_is_woken_although_looking_for_it_has_failed(tmp_path, monkeypatch):
    async def fail_once(self, limit):
        monkeypatch.undo()
        raise StoreError("cannot read")

    async with open_node(tmp_path, "2026-03-01T00:00Z") as node:
        await node.apply("d", document('<wait for="20s"/>').replace("<dscl>", '<dscl name="d">'))
        await asyncio.sleep(5)
        assert (await node.run("d"))["state"] == "waiting"
        monkeypatch.setattr(SqliteStore, "next_due_runs", fail_once)
        await asyncio.sleep(20)
        assert (await node.run("d"))["state"] == "finished"
        assert [each.key for each in node.engine.incidents] == [{"task": "parking"}]


async def test_a_commit_that_fails_under_a_background_task_ends_the_node(tmp_path):
    store = FailingStore(tmp_path, random.Random(0))
    text = document("").replace("<dscl>", '<dscl name="d" schedule="* * * * *">')
    loop = asyncio.get_running_loop()
    with pytest.raises((StoreError, CrashError)):
        async with headrace.embed(tmp_path, store=store, now=lambda: 1e9 + loop.time()) as node:
            await node.apply("d", text)
            store.fail_after(0)
            await asyncio.sleep(120)
            pytest.fail("the node has outlived a failed commit")


async def test_the_log_cleaner_is_started_again_and_leaves_no_transaction_open(
    tmp_path, monkeypatch
):
    def fail_in_a_transaction(self, file):
        with self._writer.transaction():
            monkeypatch.setattr(TailWriter, "unlist", unlist)
            raise ValueError("no luck")

    unlist = TailWriter.unlist
    compact_early(monkeypatch, rows=1)
    monkeypatch.setattr("headrace_engine.storage.log_cleaner.LINGER_S", 1)
    monkeypatch.setattr(TailWriter, "unlist", fail_in_a_transaction)
    async with open_node(tmp_path, "2026-03-01T00:00Z") as node:
        await publish(node, "in", 1)
        await asyncio.sleep(10)
        await publish(node, "in", 1, 2)
        assert [each.key for each in node.engine.incidents] == [{"task": "log-cleaner"}]


async def test_a_notice_is_sent_although_its_sender_has_failed(tmp_path, monkeypatch):
    sent = []

    async def send(self, subjects):
        sent.extend(notice.event.key for notices in subjects for notice in notices)

    async def fail_once(self, channel, taken):
        monkeypatch.setattr(Outbox, "_deliver", deliver)
        raise ValueError("no luck")

    deliver = Outbox._deliver
    monkeypatch.setattr(Outbox, "_deliver", fail_once)
    config = tmp_path / "headrace.toml"
    config.write_text(configured(ops="http://127.0.0.1/never-called"))
    async with open_node(tmp_path, "2026-03-01T00:00Z", config=config) as node:
        monkeypatch.setattr(type(node.alerts.alert_manager.channels["ops"]), "send", send)
        await node.submit(rule())
        await node.streams.publish("in", b'{"k": 1, "v": 1}')
        await asyncio.sleep(5)
        assert sent.count({"k": 1}) == 1
        assert [each.key for each in node.engine.incidents] == [{"task": "notices"}]
