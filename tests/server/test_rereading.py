"""No command has an endless pipeline repeat what another run of its document has done."""

import asyncio

import pytest

from headrace.node import rules
from headrace.node.duplicates import AlreadyReadError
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
