"""A source's gap on the console's page of streams."""

from contextlib import closing

import pytest
from playwright.sync_api import expect

from support.brokers import Nats
from support.connected import ConnectedServer, numbered


@pytest.fixture
def server(shell):
    with closing(Nats()) as far:
        far.prepare("in", max_msgs=1)
        server = ConnectedServer(shell, far=far.url)
        server.declare("source", **{"in": "far"})
        server.settle()
        server.ok("DELETE", "/v1/streams/in/ties")
        far.send("in", numbered(3))
        server.declare("source", **{"in": "far"})
        yield server


def test_a_gap_is_shown_with_what_is_known(server, console):
    console.get_by_role("link", name="Streams", exact=True).click()
    expect(console.get_by_role("group", name="Gaps")).to_contain_text("dropped the messages 1 to 2")
    expect(console.get_by_role("group", name="Sources and sinks")).to_contain_text("gap")
