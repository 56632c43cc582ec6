"""An outbox keeps a bounded part of its notices in memory, and loses none of the rest."""

import asyncio
from contextlib import asynccontextmanager

import msgspec
import pytest

from headrace_broker.faults import failed
from headrace_services.alerting import backlog, outbox
from headrace_services.alerting.channels import Channel
from headrace_services.alerting.config import ChannelConfig
from headrace_services.alerting.records import Event, Notice
from support.alerting import SystemClock

IN_MEMORY = 10


@pytest.fixture(autouse=True)
def small_memory(monkeypatch):
    monkeypatch.setattr(outbox, "MEMORY_BYTES_MAX", IN_MEMORY * 2048)
    monkeypatch.setattr(backlog, "_PAGE_NOTICES_MAX", 4)


class Receiver(Channel):
    """Fails with the kind of fault that `fault_for` gives for a key, if any."""

    concurrency = 3

    def __init__(self, fault_for):
        super().__init__(ChannelConfig("http://127.0.0.1"))
        self.fault_for = fault_for
        self.got = {}

    async def send(self, message):
        ((notice,),) = message
        key = notice.event.key["k"]
        if kind := self.fault_for(key):
            raise failed(kind, "no")
        self.got.setdefault(key, []).append(int(notice.id))


@asynccontextmanager
async def opened(node, receiver):
    async with asyncio.TaskGroup() as tasks:
        tree = await node.engine.load_tree("outbox")
        box = outbox.Outbox(node.engine, tree, receiver, tasks, lambda notice: None)
        yield box
        await box.close(1)
        await node.engine.journal.durable()


def add(box, keys, numbers):
    for number in numbers:
        for key in keys:
            event = Event(
                "id", "hot", "firing", {"k": key}, "info", "", "", None, msgspec.Raw("{}")
            )
            box.add(Notice(str(number), event, "document", 0, 0))


def test_a_dead_channels_notices_leave_memory_and_all_arrive_in_order_after_a_restart(tmp_path):
    async def while_dead(node):
        async with opened(node, Receiver(lambda key: "unavailable")) as box:
            add(box, range(7), range(9))
            await asyncio.sleep(100)
            assert (len(box), len(list(box))) == (63, IN_MEMORY)
        assert len(await node.engine.store.entries("outbox")) == IN_MEMORY + 1

    async def afterwards(node):
        receiver = Receiver(lambda key: None)
        async with opened(node, receiver) as box:
            for number in range(9, 12):
                add(box, range(7), [number])
                await asyncio.sleep(0.01)
            await asyncio.sleep(10)
            assert len(box) == 0
        assert receiver.got == {key: list(range(12)) for key in range(7)}
        assert await node.engine.store.entries("outbox") == []

    clock = SystemClock(tmp_path)
    clock.run(while_dead)
    clock.run(afterwards)


def test_refused_notices_that_fill_memory_do_not_block_the_backlog(tmp_path):
    async def scenario(node):
        receiver = Receiver(lambda key: key == "bad" and "rejected")
        async with opened(node, receiver) as box:
            add(box, ["bad"], range(30))
            add(box, range(8), range(2))
            await asyncio.sleep(200)
            assert receiver.got == {key: [0, 1] for key in range(8)}
            receiver.fault_for = lambda key: None
            await asyncio.sleep(100)
            assert receiver.got["bad"] == list(range(30))

    SystemClock(tmp_path).run(scenario)


def test_a_notice_that_may_have_arrived_is_still_known_as_such_in_the_backlog(tmp_path):
    async def scenario(node):
        async with opened(node, Receiver(lambda key: "timeout")) as box:
            add(box, ["first"], range(IN_MEMORY))
            add(box, ["second"], range(IN_MEMORY))
            while any(notice.event.key["k"] == "first" for notice in box):
                await asyncio.sleep(0.1)
            discarded = [each async for part in box.discard() for each in part]
        of_first = [each for each in discarded if each.notice.event.key["k"] == "first"]
        assert [each.may_have_arrived for each in of_first] == [True] * IN_MEMORY

    SystemClock(tmp_path).run(scenario)


def test_discarding_empties_the_backlog_too(tmp_path):
    async def scenario(node):
        receiver = Receiver(lambda key: "unavailable")
        async with opened(node, receiver) as box:
            add(box, range(5), range(7))
            await asyncio.sleep(1)
            assert sum([len(part) async for part in box.discard()]) == 35
            receiver.fault_for = lambda key: None
            add(box, [0], [7])
            await asyncio.sleep(60)
            assert (len(box), receiver.got) == (0, {0: [7]})

    SystemClock(tmp_path).run(scenario)
