"""What the store holds while a notice is sent, which is what a crash at that moment would leave."""

import asyncio

import msgspec

from headrace_engine.storage.state_tree import StateTree
from headrace_services.alerting.channels import Channel
from headrace_services.alerting.config import ChannelConfig
from headrace_services.alerting.outbox import Outbox
from headrace_services.alerting.records import Event, Notice
from support.alerting import SystemClock


def test_a_notice_is_the_oldest_stored_one_of_its_key_when_it_is_sent(tmp_path):
    """Otherwise a restart would lose it, or would repeat an older notice after it."""
    stored_at_sending = {}

    async def scenario(node):
        class Recording(Channel):
            concurrency = 4

            async def send(self, message):
                ((notice,),) = message
                entries = sorted(await node.engine.store.entries("outbox"))
                stored_at_sending[notice.id] = [msgspec.json.decode(v)["id"] for _, v in entries]

        async with asyncio.TaskGroup() as tasks:
            tree = StateTree(node.engine.journal, "outbox")
            channel = Recording(ChannelConfig("http://127.0.0.1"))
            outbox = Outbox(node.engine, tree, channel, tasks, lambda notice: None)
            for name, state in zip("abc", ("firing", "resolved", "firing"), strict=True):
                event = Event(name, "hot", state, {"k": 1}, "info", "", "", None, msgspec.Raw("{}"))
                outbox.add(Notice(name, event, "document", 0, 0))

    SystemClock(tmp_path).run(scenario)
    assert stored_at_sending == {"a": ["a", "b", "c"], "b": ["b", "c"], "c": ["c"]}
