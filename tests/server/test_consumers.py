"""Retention keeps exactly what some consumer has yet to read."""

import asyncio

import pytest

from support.catalog import doc, numbers, on_node, publish, stop

BRIEFLY = '<stream name="in" retain="5s"/>'
COPY = '<pipeline activityID="p" from="in" to="out"/>'
NEXT = '<pipeline activityID="p" from="in" to="out" start="last-run" until="caught-up"/>'
YEARLY = 'schedule="30 2 1 1 *"'
OTHER_SIDES = ['<lookup from="in" on="n" as="o"/>', '<join with="in" on="n" within="1h" as="o"/>']


def workflow(composition):
    return f'<workflow name="w"><composition>{composition}</composition></workflow>'


async def kept(node):
    """Return the events of the stream `in` that are left once they have all become old."""
    await asyncio.sleep(20)
    return await numbers(node, "in")


@pytest.mark.parametrize(
    ("composition", "more"),
    [
        (COPY, ""),
        ('<call workflow="w"/>', workflow(COPY)),
        ('<loop while="true"><pipeline from="in" start="latest"/></loop>', ""),
        ('<loop while="true"><pipeline from="in" start="last-run"/></loop>', ""),
        *((f'<pipeline from="main">{stage}</pipeline>', "") for stage in OTHER_SIDES),
    ],
)
def test_a_stopped_run_keeps_what_it_has_not_read_across_a_restart(tmp_path, composition, more):
    async def before(node):
        run = await node.submit(doc(composition, BRIEFLY, "d", more=more))
        await asyncio.sleep(1)
        await publish(node, "in", 2)
        await stop(node, run)
        await publish(node, "in", 2, 4)
        assert await kept(node) == [2, 3]

    async def after(node):
        assert await kept(node) == [2, 3]
        await node.command("d", "resume")
        assert await kept(node) == []

    on_node(tmp_path, before)
    on_node(tmp_path, after)


@pytest.mark.parametrize(
    ("composition", "more"),
    [
        (f'<wait signal="go"/>{COPY}', ""),
        ('<wait signal="go"/><call workflow="w"/>', workflow(COPY)),
        ('<pipeline from="go"><start workflow="w"/></pipeline>', workflow(COPY)),
        (f'<loop while="true">{COPY}</loop>', ""),
    ],
)
def test_a_pipeline_that_may_yet_begin_keeps_all_until_its_run_ends(tmp_path, composition, more):
    async def scenario(node):
        await node.submit(doc(composition, BRIEFLY, "d", more=more))
        await publish(node, "in", 2)
        assert await kept(node) == [0, 1]
        await node.command("d", "cancel")
        assert await kept(node) == []

    on_node(tmp_path, scenario)


def test_a_run_counts_from_when_it_is_made_or_changed(tmp_path):
    async def scenario(node):
        await node.submit(doc("", BRIEFLY, "keeper"))
        await publish(node, "in", 1)
        assert await kept(node) == []
        await node.submit(doc(COPY, name="d"), start=False)
        await publish(node, "in", 1, 2)
        assert await kept(node) == [1]
        await node.change("d", doc("", name="d"), {})
        assert await kept(node) == []

    on_node(tmp_path, scenario)


def test_a_failed_run_keeps_what_it_has_not_read(tmp_path):
    async def scenario(node):
        await node.submit(doc(COPY, BRIEFLY, "d"))
        await publish(node, "in", 1)
        await node.streams.end("out")
        await publish(node, "in", 1, 2)
        assert (await node.run("d", 60))["state"] == "failed"
        assert await kept(node) == [1]

    on_node(tmp_path, scenario)


@pytest.mark.parametrize(
    "composition",
    [
        NEXT,
        *(
            f'<pipeline from="main" start="last-run" until="caught-up">{stage}</pipeline>'
            for stage in OTHER_SIDES
        ),
    ],
)
def test_the_next_run_keeps_what_it_will_read_until_its_document_is_forgotten(
    tmp_path, composition
):
    text = doc(composition, BRIEFLY, "d", attributes=YEARLY)

    async def before(node):
        await node.apply("d", text)
        await publish(node, "in", 2)
        assert await kept(node) == [0, 1]
        assert (await node.submit(text, wait_s=60))["state"] == "finished"
        await publish(node, "in", 2, 4)

    async def after(node):
        assert await kept(node) == [2, 3]
        node.documents.remove("d")
        assert await kept(node) == []

    on_node(tmp_path, before)
    on_node(tmp_path, after)


def test_a_document_that_comes_back_reports_what_has_expired_meanwhile(tmp_path):
    text = doc(NEXT, BRIEFLY, "d")

    async def scenario(node):
        await node.apply("d", text)
        await node.run("d", 60)
        node.documents.remove("d")
        await publish(node, "in", 3)
        assert await kept(node) == []
        assert list(node.engine.incidents) == []
        await node.apply("d", text)
        (incident,) = node.engine.incidents
        assert incident.name == "headrace.pipeline-gap"
        assert "offsets 0 to 2 of in" in incident.message

    on_node(tmp_path, scenario)


def test_the_registry_shows_each_kind_of_consumer_with_its_lag(tmp_path):
    async def scenario(node):
        joining = f'<pipeline activityID="p" from="in">{OTHER_SIDES[1]}</pipeline>'
        run = await node.submit(doc(joining, '<stream name="in" sink="a"/>', "d"))
        await node.apply("nightly", doc(NEXT, name="nightly", attributes=YEARLY))
        await publish(node, "in", 2)
        await stop(node, run)
        await publish(node, "in", 2, 5)
        await asyncio.sleep(10)
        consumers = await node.consumers.offsets()
        return {(one.stream, one.kind): node.consumers.lag(one) for one in consumers}

    assert on_node(tmp_path, scenario) == {
        ("in", "pipeline"): 3,
        ("in", "other-side"): 3,
        ("in", "next-run"): 5,
        ("in", "sink"): 0,
        ("alerts", "alert-delivery"): 0,
    }


def test_a_sweep_loads_no_run(tmp_path, monkeypatch):
    async def scenario(node):
        await stop(node, await node.submit(doc(COPY, BRIEFLY, "d")))
        await publish(node, "in", 1)
        await kept(node)
        monkeypatch.setattr(node.engine.store, "entries", None)
        assert await kept(node) == [0]

    on_node(tmp_path, scenario)
