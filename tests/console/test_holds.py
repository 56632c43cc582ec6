"""The runs that hold retention back, on the console's pages of streams."""

import pytest
from playwright.sync_api import expect

from support.catalog import doc
from support.server import Server


@pytest.fixture
def server(shell):
    return Server(shell).start()


def test_a_failed_run_that_holds_events_is_shown_with_their_stream(server, console):
    failing = doc('<fail/><pipeline from="in"/>', '<stream name="in" retain="1s"/>', "broken")
    server.submit(failing, "wait=5s")
    server.publish("in", [{"n": 1}])
    holds = console.get_by_role("group", name="Retention is held back")
    console.get_by_role("link", name="Streams", exact=True).click()
    expect(holds).to_contain_text("broken")
    holds.get_by_role("link", name="in", exact=True).click()
    expect(console.get_by_role("group", name="Latest events")).to_be_visible()
    expect(holds).to_contain_text("failed")
