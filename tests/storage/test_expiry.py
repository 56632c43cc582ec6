"""What expires does so by the time that has passed, whatever the system clock is set to."""

import asyncio

from support.alerting import SystemClock, events_of
from support.world import document

KEEPING = document("", more='<streams><stream name="in" retain="10m"/></streams>')


def test_a_clock_that_is_set_forward_deletes_nothing_and_holds_nothing_up(tmp_path):
    clock = SystemClock(tmp_path)

    async def scenario(node):
        await node.submit(KEEPING, name="ended")
        await node.streams.publish("in", b'{"n": 1}', key="once")
        await asyncio.sleep(60)
        clock.wrong_s = 400 * 86_400
        await asyncio.sleep(130)
        await node.streams.publish("in", b'{"n": 1}', key="once")
        assert await events_of(node, "in") == [{"n": 1}]
        assert (await node.run("ended"))["state"] == "finished"

        clock.wrong_s = 0
        await node.streams.publish("in", b'{"n": 2}')
        await asyncio.sleep(700)
        assert await events_of(node, "in") == []

    clock.run(scenario)
