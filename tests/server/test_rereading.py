"""No command has an endless pipeline repeat what another run of its document has done."""

import asyncio

import pytest

from headrace.node import rules
from headrace.node.duplicates import AlreadyReadError, AlreadyRunningError
from headrace_engine.runtime.change import RereadError
from support.catalog import doc, numbers, on_node, publish, stop


def copy(attributes='to="out"', stages="", name="d", **more):
    pipeline = f'<pipeline activityID="p" from="in" {attributes}>{stages}</pipeline>'
    return doc(pipeline, name=name, variables="x:int=0", **more)


async def read_two_and(node, halt, text):
    """Return the id of a run that has read two events, and has then been stopped or cancelled."""
    run = await node.submit(text)
    await publish(node, "in", 2)
    await node.command(run["id"], halt)
    await node.run(run["id"], 10)
    return run["id"]


@pytest.mark.parametrize(
    ("halt", "command"),
    [
        ("stop", "rerun"),
        ("stop", "submit"),
        ("cancel", "rerun"),
        ("cancel", "submit"),
        ("cancel", "apply"),
    ],
)
def test_a_new_run_does_not_double_the_output_of_a_halted_one(tmp_path, halt, command):
    edited = copy(stages='<filter where="n >= 0"/>')
    arguments = {"rerun": ["d"], "submit": [copy()], "apply": ["d", edited]}[command]

    async def scenario(node):
        earlier = await read_two_and(node, halt, copy())
        with pytest.raises(AlreadyReadError, match=earlier) as refusal:
            await getattr(node, command)(*arguments)
        assert refusal.value.code == "output_would_double"
        assert ("resume that run" in str(refusal.value)) == (halt == "stop")
        await asyncio.sleep(5)
        assert await numbers(node, "out") == [0, 1]
        await getattr(node, command)(*arguments, force=True)
        await asyncio.sleep(5)
        assert await numbers(node, "out") == [0, 1, 0, 1]

    on_node(tmp_path, scenario)


@pytest.mark.parametrize("name", ["d", None])
def test_the_refusal_outlasts_the_cancelled_run_and_a_restart(tmp_path, name):
    async def cancel(node):
        await read_two_and(node, "cancel", copy(name=name))
        await asyncio.sleep(30)
        assert (await node.queries.listing(None, None, None, 9))["runs"] == []

    async def after_restart(node):
        with pytest.raises(AlreadyReadError):
            await node.submit(copy(name=name))

    on_node(tmp_path, cancel, retain_runs_s=10)
    on_node(tmp_path, after_restart)


@pytest.mark.parametrize("halt", ["stop", "cancel"])
@pytest.mark.parametrize(
    ("text", "values"),
    [
        (copy('to="out" start="latest"'), {}),
        (copy('to="other"'), {}),
        (copy('to="out" until="caught-up"'), {}),
        (copy(), {"x": 1}),
        (copy(name="another"), {}),
    ],
    ids=["latest", "other output", "bounded", "other values", "other document"],
)
def test_what_is_no_repeat_is_accepted(tmp_path, halt, text, values):
    async def scenario(node):
        await read_two_and(node, halt, copy())
        run = await node.submit(text, values)
        assert run["state"] == "running"

    on_node(tmp_path, scenario)


def test_events_that_have_expired_cannot_be_repeated(tmp_path):
    text = copy(streams='<stream name="in" retain="10s"/>')

    async def scenario(node):
        await read_two_and(node, "cancel", text)
        assert (await node.apply("d", text, dry_run=True))["action"] == "refused"
        await asyncio.sleep(30)
        await node.apply("d", text)
        await publish(node, "in", 2, 3)
        assert await numbers(node, "out") == [0, 1, 2]

    on_node(tmp_path, scenario)


@pytest.mark.parametrize(
    ("second", "stages", "repeated"),
    [
        ('to="other"', '<alert name="hot" when="n > 0"/>', "alerts 'hot'"),
        ('to="other"', '<emit to="side"/>', "rows in 'side'"),
        ('to="out" start="last-run"', "", "rows in 'out'"),
    ],
)
def test_an_edit_that_keeps_an_output_is_refused(tmp_path, second, stages, repeated):
    async def scenario(node):
        await read_two_and(node, "cancel", copy(stages=stages))
        with pytest.raises(AlreadyReadError, match=repeated):
            await node.submit(copy(second, stages))

    on_node(tmp_path, scenario)


def test_only_the_run_that_has_come_furthest_may_go_on(tmp_path):
    async def scenario(node):
        behind = await node.submit(copy())
        await stop(node, behind)
        unstarted = await node.submit(copy(), start=False)
        ahead = await read_two_and(node, "stop", copy())
        for run, event in (behind, "resume"), (unstarted, "start"):
            with pytest.raises(AlreadyReadError, match=ahead):
                await node.command(run["id"], event)
        await node.command(ahead, "resume")
        await publish(node, "in", 2, 3)
        assert await numbers(node, "out") == [0, 1, 2]

    on_node(tmp_path, scenario)


def test_a_new_rule_does_not_resume_a_duplicate(tmp_path):
    decide = """<rules activityID="r" timeout="2s">
        <rule test="x = 1"><wait for="1s"/></rule></rules>"""
    text = doc(decide + '<pipeline from="in" to="out"/>', name="d", variables="x:int=0")

    async def scenario(node):
        first, second = [await node.submit(text, wait_s=5) for _ in range(2)]
        assert first["state"] == second["state"] == "failed"
        await node.change(first["id"], text.replace("x = 1", "x = 0"), {})
        await node.command(first["id"], "resume")
        added = await rules.add(
            node, second["id"], None, rules.NewRule("x < 1", '<wait for="1s"/>')
        )
        assert first["id"] in added["note"]
        await asyncio.sleep(5)
        await publish(node, "in", 2)
        assert await numbers(node, "out") == [0, 1]

    on_node(tmp_path, scenario)


@pytest.mark.parametrize("start", ["oldest", "last-run"])
def test_a_renamed_pipeline_is_reset_only_by_force(tmp_path, start):
    text = copy(f'to="out" start="{start}"')

    async def scenario(node):
        await node.apply("d", text)
        await publish(node, "in", 2)
        with pytest.raises(RereadError):
            await node.apply("d", text.replace('"p"', '"q"'), reset=["p"])
        await node.apply("d", text.replace('"p"', '"q"').replace('"out"', '"new"'), reset=["p"])
        await asyncio.sleep(5)
        assert await numbers(node, "out") == await numbers(node, "new") == [0, 1]

    on_node(tmp_path, scenario)


@pytest.mark.parametrize(("name", "file"), [("d", None), (None, None), (None, "copied")])
def test_another_id_or_file_name_does_not_hide_a_duplicate(tmp_path, name, file):
    text = copy(stages='<filter where="n >= 0"/>', name=name)

    async def scenario(node):
        first = await node.submit(text)
        await publish(node, "in", 2)
        with pytest.raises(AlreadyRunningError):
            await node.submit(text.replace('"p"', '"q"'), name=file)
        await node.command(first["id"], "cancel")
        with pytest.raises(AlreadyReadError):
            await node.submit(text.replace('"p"', '"q"'), name=file)

    on_node(tmp_path, scenario)


def test_a_duplicate_is_found_when_a_variable_is_added_or_removed(tmp_path):
    pipeline = '<pipeline from="in" to="out"/>'

    async def scenario(node):
        await node.submit(doc(pipeline, name="d", variables="x:int=0 y:int=0"), {"x": 1, "y": 1})
        for variables in "x:int=0", "x:int=0 y:int=1 z:int=0":
            with pytest.raises(AlreadyRunningError):
                await node.submit(doc(pipeline, name="d", variables=variables), {"x": 1})
        await node.submit(doc(pipeline, name="d", variables="x:int=0"), {"x": 2})

    on_node(tmp_path, scenario)


def test_apply_changes_its_own_run_and_not_one_with_other_values(tmp_path):
    async def scenario(node):
        own = (await node.apply("d", copy(), {"x": 1}))["run"]
        await asyncio.sleep(1)
        await node.submit(copy(), {"x": 2})
        edited = copy(stages='<filter where="n > 0"/>')
        assert (await node.apply("d", edited, {"x": 1}))["run"] == own
        with pytest.raises(AlreadyRunningError):
            await node.apply("d", edited, {"x": 2})
        await stop(node, {"id": own})
        assert (await node.apply("d", copy(), {"x": 1}))["run"] == own
        await asyncio.sleep(1)
        rerun = await node.rerun(own)
        assert (await node.apply("d", edited, {"x": 1}))["run"] == rerun["id"]

    on_node(tmp_path, scenario)
