"""Only a command that brings a document changes the catalog, and none does harm unasked."""

import asyncio
import json

import pytest

from headrace.node.catalog_updates import DeclarationsDifferError, RetentionShortenedError
from headrace.node.duplicates import AlreadyRunningError
from headrace_engine.runtime.change import RereadError
from support.catalog import doc, numbers, on_node, publish, sources, stop

COPY = '<pipeline activityID="p" from="in" to="out"/>'
WAIT = '<wait signal="go"/>'
SOURCE_A = '<stream name="in" source="a"/>'
SOURCE_B = '<stream name="other" source="b"/>'
CHILD = '<workflow name="w"><composition/></workflow>'
STARTING = '<pipeline from="go"><start workflow="w"/></pipeline>'


def keeping(span, name="d", composition="", **more):
    return doc(composition, f'<stream name="in" retain="{span}"/>', name, **more)


def test_a_rerun_does_not_bring_back_an_old_retention(tmp_path):
    async def scenario(node):
        first = await node.apply("d", keeping("10s"))
        await node.run("d", 10)
        await node.apply("d", keeping("365d"))
        await publish(node, "in", 3)
        await node.rerun(first["run"], wait_s=10)
        await asyncio.sleep(60)
        assert await numbers(node, "in") == [0, 1, 2]
        assert (await node.apply("d", keeping("365d")))["action"] == "unchanged"

    on_node(tmp_path, scenario)


def test_a_rerun_of_a_child_does_not_revive_a_source(tmp_path):
    async def scenario(node):
        await node.apply("d", doc(STARTING, SOURCE_A, "d", more=CHILD))
        await publish(node, "go", 1)
        await node.apply("d", doc(STARTING, "", "d", more=CHILD))
        assert (await node.rerun("d.w", wait_s=10))["state"] == "finished"
        assert sources(node) == []

    on_node(tmp_path, scenario)


def test_neither_new_values_nor_a_scheduled_run_revives_a_source(tmp_path):
    async def scenario(node):
        every_minute = 'schedule="* * * * *"'
        await node.apply("s", doc("", SOURCE_B, "s", attributes=every_minute))
        run = await node.submit(doc(WAIT, SOURCE_A, "d", "x:int=0"), start=False)
        node.catalog.unbind("in")
        node.catalog.unbind("other")
        await node.change(run["id"], None, {"x": 1})
        await asyncio.sleep(90)
        assert (await node.run("s"))["state"] == "finished"
        assert sources(node) == []

    on_node(tmp_path, scenario)


def test_a_change_of_a_child_declares_for_its_whole_document(tmp_path):
    child = f'<workflow name="w"><composition>{WAIT}</composition></workflow>'

    async def scenario(node):
        await node.submit(doc(STARTING, SOURCE_A, "d", more=child))
        await publish(node, "go", 1)
        await stop(node, await node.run("d.w"))
        await node.change("d.w", doc(STARTING, SOURCE_B, "d", more=child), {})
        assert sources(node) == ["other"]

    on_node(tmp_path, scenario)


def test_a_rerun_with_new_declarations_is_refused_until_they_are_declared(tmp_path):
    async def scenario(node):
        first = await node.submit(doc("", SOURCE_A, "d"), wait_s=10)
        await node.rerun(first["id"], doc("<sequence/>", SOURCE_A, "d"), wait_s=10)
        newer = doc("", SOURCE_B, "d")
        with pytest.raises(DeclarationsDifferError, match="sources and sinks"):
            await node.rerun(first["id"], newer)
        assert sources(node) == ["in"]
        await node.submit(newer, start=False)
        assert (await node.rerun(first["id"], newer, wait_s=10))["state"] == "finished"

    on_node(tmp_path, scenario)


def typed(kind):
    return f'<stream name="in"><field name="n" type="{kind}"/></stream>'


def cube(measure):
    return f'<cube name="c" from="in"><measure name="m">{measure}</measure></cube>'


@pytest.mark.parametrize(
    ("own", "name", "overruling"),
    [
        (SOURCE_A, "d", ""),
        ('<stream name="in" retain="1d"/>', "d", '<stream name="in"/>'),
        (typed("int"), "other", typed("string")),
        ('<view name="v">select 1</view>', "other", '<view name="v">select 2</view>'),
        (cube("count(*)"), "other", cube("sum(n)")),
    ],
)
def test_apply_restores_what_has_been_overruled_and_says_so(tmp_path, own, name, overruling):
    async def scenario(node):
        async def action(**options):
            return (await node.apply("d", doc("", own, "d"), **options))["action"]

        assert [await action(), await action()] == ["started", "unchanged"]
        await node.submit(doc("", overruling, name), wait_s=10)
        assert [await action(dry_run=True), await action()] == ["changed", "changed"]
        assert await action() == "unchanged"

    on_node(tmp_path, scenario)


def test_documents_that_declare_different_parts_of_a_stream_are_both_unchanged(tmp_path):
    documents = {"x": doc("", SOURCE_A, "x"), "y": doc("", typed("int"), "y")}

    async def scenario(node):
        return [(await node.apply(name, text))["action"] for name, text in documents.items()]

    assert on_node(tmp_path, scenario) == ["started", "started"]
    assert on_node(tmp_path, scenario) == ["unchanged", "unchanged"]


def test_unnamed_documents_keep_their_own_sources_until_their_runs_are_cancelled(tmp_path):
    async def submit(node):
        runs = [await node.submit(doc(WAIT, streams)) for streams in (SOURCE_A, SOURCE_A, SOURCE_B)]
        await node.submit(doc(""))
        (tmp_path / "a.jsonl").write_text('{"n": 1}\n')
        await asyncio.sleep(10)
        assert await numbers(node, "in") == [1]
        return runs

    async def cancel(node):
        left = []
        for run in runs:
            await node.command(run["id"], "cancel")
            left.append(sources(node))
        return left

    runs = on_node(tmp_path, submit)
    assert on_node(tmp_path, cancel) == [["in", "other"], ["other"], []]


def test_a_rerun_is_refused_if_the_source_of_its_unnamed_document_has_ended(tmp_path):
    async def scenario(node):
        run = await node.submit(doc(COPY, SOURCE_A))
        await node.command(run["id"], "cancel")
        with pytest.raises(DeclarationsDifferError, match="source of 'in' has ended"):
            await node.rerun(run["id"])
        await node.submit(doc(COPY, SOURCE_A))
        assert sources(node) == ["in"]

    on_node(tmp_path, scenario)


def test_a_view_over_a_stream_protects_its_retention(tmp_path):
    async def scenario(node):
        await node.apply("reader", doc(streams='<view name="v">select * from "in"</view>'))
        with pytest.raises(RetentionShortenedError, match="'reader'"):
            await node.apply("d", keeping("2s"))

    on_node(tmp_path, scenario)


def test_an_unnamed_document_ends_with_its_last_run_and_an_alert(tmp_path):
    async def scenario(node):
        await node.submit(doc("", SOURCE_A))
        await node.submit(doc("", SOURCE_B, "named"))
        await asyncio.sleep(80)
        await node.submit(doc("", SOURCE_A))
        await asyncio.sleep(80)
        assert sources(node) == ["in", "other"]
        await asyncio.sleep(100)
        assert sources(node) == ["other"]
        assert list(node.catalog.entries()) == ["named"]
        assert [(one.name, one.key) for one in node.engine.incidents] == [
            ("headrace.connectors-ended", {"stream": "in"})
        ]

    on_node(tmp_path, scenario, retain_runs_s=100)


def test_a_change_of_an_unnamed_run_replaces_only_its_own_declarations(tmp_path):
    async def scenario(node):
        await node.submit(doc("", SOURCE_B))
        run = await node.submit(doc(WAIT, SOURCE_A), start=False)
        await node.change(run["id"], doc(WAIT, '<stream name="third" source="a"/>'), {})
        assert sources(node) == ["other", "third"]

    on_node(tmp_path, scenario)


@pytest.mark.parametrize("command", ["submit", "apply", "change"])
def test_a_shorter_retention_needs_the_name_of_its_stream(tmp_path, command):
    async def scenario(node):
        await node.submit(doc(WAIT, name="d"), start=False)
        await publish(node, "in", 3)
        shorter = keeping("2s", composition=WAIT)
        arguments = {"submit": [shorter], "apply": ["d", shorter], "change": ["d", shorter, {}]}
        give = getattr(node, command)
        with pytest.raises(RetentionShortenedError, match="3 stored events"):
            await give(*arguments[command], shorten=["another"])
        await asyncio.sleep(10)
        assert await numbers(node, "in") == [0, 1, 2]
        assert (await node.run("d"))["state"] == "initialised"
        await give(*arguments[command], shorten=["in"])
        await asyncio.sleep(10)
        assert await numbers(node, "in") == []

    on_node(tmp_path, scenario)


@pytest.mark.parametrize(
    "other",
    [doc(COPY, name="x"), doc('<pipeline from="s" to="in"/>', name="x"), keeping("1d", "x")],
)
def test_an_empty_stream_is_shortened_freely_only_if_no_other_document_uses_it(tmp_path, other):
    async def scenario(node):
        await node.apply("d", keeping("2h"))
        await node.apply("d", keeping("1h"))
        await node.submit(other)
        with pytest.raises(RetentionShortenedError, match="for 'x'"):
            await node.apply("d", keeping("2s"))

    on_node(tmp_path, scenario)


def test_a_stream_is_kept_for_ever_once_the_document_that_set_its_retention_drops_it(tmp_path):
    async def scenario(node):
        await node.apply("short", keeping("2s", "short"))
        await node.apply("long", keeping("20s", "long"))
        await publish(node, "in", 1)
        await node.apply("long", doc("", name="long"))
        await asyncio.sleep(60)
        assert await numbers(node, "in") == [0]
        assert (await node.apply("short", keeping("2s", "short"), dry_run=True))[
            "action"
        ] == "refused"

    on_node(tmp_path, scenario)


def test_the_command_line_counts_the_events_at_stake_and_shortens_on_request(server, shell):
    server.publish("in", [{"n": 1}, {"n": 2}])
    shell.write("d.xml", keeping("1h"))
    dry_run = shell("apply", "d.xml", "--dry-run", "--json")
    result = json.loads(dry_run.stdout)
    assert (dry_run.returncode, result["action"]) == (1, "refused")
    assert result["shortened"] == [{"stream": "in", "retain_s": 3600, "events": 2}]
    refusal = server("POST", "/v1/runs", keeping("1h"))
    assert (refusal.status, refusal.json["code"]) == (409, "retention_shortened")
    assert shell("apply", "d.xml", "--shorten", "in").returncode == 0
    shell.write("d.xml", keeping("1m"))
    assert "--shorten in" in shell("submit", "d.xml").stderr
    assert shell("submit", "d.xml", "--shorten", "in").returncode == 0


@pytest.mark.parametrize("name", ["d", None])
def test_of_concurrent_submits_of_an_endless_pipeline_one_is_accepted(tmp_path, name):
    async def scenario(node):
        submits = (node.submit(doc(COPY, name=name)) for _ in range(3))
        first, *others = await asyncio.gather(*submits, return_exceptions=True)
        assert [refusal.run_id for refusal in others] == [first["id"], first["id"]]
        await publish(node, "in", 2)
        assert await numbers(node, "out") == [0, 1]

    async def after_restart(node):
        with pytest.raises(AlreadyRunningError):
            await node.submit(doc(COPY, name=name))

    on_node(tmp_path, scenario)
    on_node(tmp_path, after_restart)


def test_what_is_no_duplicate_is_accepted(tmp_path):
    text = doc(COPY, name="d", variables="x:int=0")

    async def scenario(node):
        first = await node.submit(text, key="once")
        assert (await node.submit(text, key="once"))["id"] == first["id"]
        with pytest.raises(AlreadyRunningError):
            await node.submit(text, {"x": 0})
        await node.submit(text, {"x": 1})
        await node.submit(text, force=True)
        for _ in range(2):
            await node.submit(doc(WAIT + '<pipeline from="in" until="caught-up"/>', name="finite"))
        for limit in 1, 2:
            await node.submit(doc(f'<pipeline from="in"><filter where="n > {limit}"/></pipeline>'))

    on_node(tmp_path, scenario)


def test_scheduled_runs_and_children_may_have_the_same_endless_pipeline(tmp_path):
    child = f'<workflow name="w"><composition>{COPY}</composition></workflow>'

    async def scenario(node):
        await node.apply(
            "s", doc(COPY, name="s", attributes='schedule="* * * * *" overlap="allow"')
        )
        await node.submit(doc(STARTING, name="d", more=child))
        await publish(node, "go", 2)
        await asyncio.sleep(130)
        for name in "s", "d.w":
            await stop(node, await node.run(name))
            await node.command(name, "resume")
            assert len((await node.queries.listing(name, "running", None, 9))["runs"]) == 2
        await stop(node, await node.run("d.w"))
        await node.rerun("d.w")

    on_node(tmp_path, scenario)


def test_no_other_command_starts_a_duplicate(tmp_path):
    text = doc(COPY, name="d")

    async def scenario(node):
        stopped = await node.submit(text)
        await stop(node, stopped)
        running = await node.rerun(stopped["id"], wait_s=1)
        unstarted = await node.submit(text, start=False)
        for attempt in (
            node.rerun(stopped["id"]),
            node.command(stopped["id"], "resume"),
            node.command(unstarted["id"], "start"),
            node.apply("d", text),
        ):
            with pytest.raises(AlreadyRunningError, match=running["id"]):
                await attempt
        assert await node.commands.command_all("resume", "d", ("stopped",)) == []
        await node.command(running["id"], "cancel")
        await node.command(stopped["id"], "resume")

    on_node(tmp_path, scenario)


def test_the_command_line_names_the_duplicate_and_forces_it_on_request(server, shell):
    shell.write("d.xml", doc(COPY, name="d"))
    first = server.submit(doc(COPY, name="d"))
    refusal = server("POST", "/v1/runs", doc(COPY, name="d"))
    assert (refusal.status, refusal.json["code"]) == (409, "already_running")
    assert first in shell("submit", "d.xml").stderr
    assert shell("submit", "d.xml", "--force").returncode == 0
    assert shell("stop", "d").returncode == 0
    for command in "resume", "rerun":
        assert first in shell(command, "d").stderr
    assert shell("rerun", "d", "--force").returncode == 0


@pytest.mark.parametrize(
    ("composition", "more", "reset"),
    [
        (COPY, "", "p"),
        (f'<loop activityID="l" while="true">{COPY}</loop>', "", "l"),
        (
            '<call activityID="c" workflow="w"/>',
            f'<workflow name="w"><composition>{COPY}</composition></workflow>',
            "c",
        ),
    ],
)
def test_a_reset_reads_a_stream_again_only_by_force(tmp_path, composition, more, reset):
    text = doc(composition, name="d", more=more)

    async def scenario(node):
        await node.apply("d", text)
        await publish(node, "in", 2)
        assert (await node.apply("d", text, reset=[reset], dry_run=True))["action"] == "refused"
        with pytest.raises(RereadError):
            await node.apply("d", text, reset=[reset])
        await stop(node, await node.run("d"))
        with pytest.raises(RereadError):
            await node.change("d", None, {}, [reset])
        await node.command("d", "resume")
        await asyncio.sleep(5)
        assert await numbers(node, "out") == [0, 1]
        await node.apply("d", text, reset=[reset], force=True)
        await asyncio.sleep(5)
        assert await numbers(node, "out") == [0, 1, 0, 1]

    on_node(tmp_path, scenario)


def test_a_reset_after_the_run_has_ended_is_refused_too(tmp_path):
    text = doc(COPY.replace("/>", ' until="caught-up"/>'), name="d")

    async def scenario(node):
        await publish(node, "in", 2)
        await node.apply("d", text)
        await node.run("d", 10)
        with pytest.raises(RereadError):
            await node.apply("d", text, reset=["p"])

    on_node(tmp_path, scenario)


def test_a_folder_whose_documents_disagree_on_a_retention_is_not_applied(server, shell):
    shell.write("a.xml", keeping("30d", "a"))
    shell.write("b.xml", keeping("1d", "b"))
    result = shell("apply", "a.xml", "b.xml")
    assert result.returncode == 2
    assert "different retentions" in result.stderr
    assert server.ok("GET", "/v1/documents")["documents"] == []
