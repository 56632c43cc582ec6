"""What one document does to the streams and connectors of another is refused, or is said."""

import asyncio

import pytest

from headrace.node.connector_use import ConnectorInUseError
from headrace_dscl.errors import DocumentError
from headrace_engine.runtime.scheduler import UnknownError
from support.catalog import doc, numbers, on_node, publish, sources
from support.world import read_lines

COPY = '<pipeline from="in" to="out"/>'
WAIT = '<wait signal="go"/>'


@pytest.mark.parametrize("way_on", ["force", "cancel"])
def test_a_submit_does_not_end_the_source_of_an_unfinished_run_with_its_name(tmp_path, way_on):
    first = doc(WAIT, '<stream name="in" source="a"/>')
    second = doc(WAIT, '<stream name="other" source="b"/>')

    async def scenario(node):
        submits = (node.submit(text, name="main") for text in (first, second))
        run, refusal = await asyncio.gather(*submits, return_exceptions=True)
        assert isinstance(refusal, ConnectorInUseError)
        assert run["id"] in str(refusal)
        assert sources(node) == ["in"]
        if way_on == "cancel":
            await node.command(run["id"], "cancel")
        await node.submit(second, name="main", force=way_on == "force")
        assert sources(node) == ["other"]

    on_node(tmp_path, scenario)


@pytest.mark.parametrize("command", ["apply", "submit"])
def test_of_two_documents_that_race_for_a_sinks_file_one_is_refused(tmp_path, command):
    async def scenario(node):
        def send(name):
            text = doc(
                f'<pipeline from="in" to="{name}"/>', f'<stream name="{name}" sink="b"/>', name
            )
            return node.apply(name, text) if command == "apply" else node.submit(text)

        answers = await asyncio.gather(send("x"), send("y"), return_exceptions=True)
        assert sum(isinstance(answer, DocumentError) for answer in answers) == 1
        assert len(node.streams.connectors.listing()) == 1

    on_node(tmp_path, scenario)


def test_a_cancel_that_ends_a_sink_with_events_to_deliver_is_reported(tmp_path):
    text = doc(COPY, '<stream name="out" sink="b"/>')
    file = tmp_path / "b.jsonl"

    async def scenario(node):
        file.unlink()
        file.mkdir()
        run = await node.submit(text)
        await publish(node, "in", 3)
        await node.command(run["id"], "cancel")
        (incident,) = node.engine.incidents
        assert (incident.name, incident.row) == ("headrace.connectors-ended", {"undelivered": 3})
        node.engine.incidents.close(incident.id)
        file.rmdir()
        run = await node.submit(text, start=False)
        await asyncio.sleep(30)
        assert [row["n"] for row in read_lines(file)] == [0, 1, 2]
        await node.command(run["id"], "cancel")
        assert list(node.engine.incidents) == []

    on_node(tmp_path, scenario)


def test_forgetting_a_submitted_document_lets_its_unread_events_expire(tmp_path):
    pipeline = '<pipeline from="in" to="out" start="last-run" until="caught-up"/>'

    async def scenario(node):
        await node.submit(doc(pipeline, '<stream name="in" retain="10s"/>', "once"), wait_s=5)
        await publish(node, "in", 2)
        await asyncio.sleep(30)
        assert await numbers(node, "in") == [0, 1]
        node.documents.remove("once")
        await asyncio.sleep(30)
        assert await numbers(node, "in") == []
        with pytest.raises(UnknownError):
            node.documents.remove("once")

    on_node(tmp_path, scenario)


def test_apply_notes_a_retention_that_another_document_has_declared(tmp_path):
    async def scenario(node):
        await node.apply("a", doc(WAIT, '<stream name="in" retain="2h"/>', "a"))
        (note,) = (await node.apply("b", doc(COPY, name="b")))["notes"]
        assert "'in' keeps its events for only 2h" in note
        assert (await node.apply("a", doc(WAIT, '<stream name="in"/>', "a")))["notes"] == []

    on_node(tmp_path, scenario)


def test_the_command_line_forgets_a_submitted_document(server, shell):
    server.submit(doc('<pipeline from="in" to="out" start="last-run"/>', name="once"))
    assert shell("forget", "once").returncode == 0
    assert server.run("once", wait="10s")["state"] == "stopped"
    assert shell("forget", "once").returncode != 0
