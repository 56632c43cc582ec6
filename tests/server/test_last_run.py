"""A new version of a document neither skips nor repeats what its start="last-run" pipeline reads."""

import asyncio

import pytest

from headrace_engine.runtime.change import LossError, RereadError
from headrace_engine.workflow.lifecycle import ConflictError
from support.catalog import doc, numbers, on_node, publish

WINDOW = '<window activityID="w" size="{}"><aggregate name="n">count(*)</aggregate></window>'


def copying(source="old", name="d", pipeline="p", stages="", to="out", schedule=True):
    return doc(
        f'<pipeline activityID="{pipeline}" from="{source}" to="{to}" start="last-run" '
        f'until="caught-up">{stages}</pipeline>',
        name=name,
        attributes='schedule="* * * * *"' if schedule else "",
    )


async def after_one_run(node, text):
    await publish(node, "old", 1, 3)
    await publish(node, "new", 11, 14)
    await node.apply("d", text)
    await asyncio.sleep(61)


@pytest.mark.parametrize("schedule", [True, False])
def test_another_stream_is_read_from_its_start_after_a_reset(tmp_path, schedule):
    async def scenario(node):
        await after_one_run(node, copying(schedule=schedule))
        edited = copying("new", schedule=schedule)
        preview = await node.apply("d", edited, dry_run=True)
        assert (preview["action"], preview["lost"]) == ("refused", ["p"])
        with pytest.raises(LossError, match="another stream"):
            await node.submit(edited)
        await node.apply("d", edited, reset=["p"])
        await asyncio.sleep(61)
        assert await numbers(node, "out") == [1, 2, 11, 12, 13]

    on_node(tmp_path, scenario)


def test_a_rerun_of_an_old_version_does_not_take_the_offset_of_another_stream(tmp_path):
    async def scenario(node):
        await after_one_run(node, copying())
        old = await node.run("d")
        await node.apply("d", copying("new"), reset=["p"])
        await asyncio.sleep(61)
        await publish(node, "old", 3, 7)
        again = await node.rerun(old["id"], wait_s=10)
        assert "has its offset in 'new'" in again["error"]["message"]
        assert await numbers(node, "out") == [1, 2, 11, 12, 13]

    on_node(tmp_path, scenario)


@pytest.mark.parametrize(("edited", "reset"), [(copying(pipeline="q"), []), (copying(), ["p"])])
def test_the_same_stream_is_read_again_only_by_force(tmp_path, edited, reset):
    async def scenario(node):
        await after_one_run(node, copying())
        with pytest.raises(RereadError):
            await node.apply("d", edited, reset=reset)
        await asyncio.sleep(61)
        assert await numbers(node, "out") == [1, 2]
        await node.apply("d", edited, reset=reset, force=True)
        await asyncio.sleep(61)
        assert await numbers(node, "out") == [1, 2, 1, 2]

    on_node(tmp_path, scenario)


def test_a_new_pipeline_with_another_output_reads_from_the_start(tmp_path):
    async def scenario(node):
        await after_one_run(node, copying())
        result = await node.apply("d", copying(pipeline="q", to="elsewhere"))
        assert (result["added"], result["removed"]) == (["q"], ["p"])
        await asyncio.sleep(61)
        assert await numbers(node, "elsewhere") == [1, 2]

    on_node(tmp_path, scenario)


def test_a_stage_that_cannot_use_its_state_needs_a_reset(tmp_path):
    async def scenario(node):
        await after_one_run(node, copying(stages=WINDOW.format("1h")))
        edited = copying(stages=WINDOW.format("1d"))
        with pytest.raises(LossError, match="--reset w"):
            await node.apply("d", edited)
        await node.apply("d", edited, reset=["w"])
        await publish(node, "old", 5)
        await asyncio.sleep(61)
        assert (await node.run("d"))["state"] == "finished"
        assert await numbers(node, "out") == [2, 5]

    on_node(tmp_path, scenario)


def test_two_unnamed_documents_do_not_share_an_offset(tmp_path):
    async def scenario(node):
        first = copying(name=None, schedule=False)
        await publish(node, "old", 2)
        await node.submit(first, wait_s=10)
        with pytest.raises(ConflictError, match="another unnamed document"):
            await node.submit(copying(name=None, to="other", schedule=False))
        await publish(node, "old", 2, 3)
        await node.submit(first, wait_s=10)
        await publish(node, "old", 3, 4)
        await node.submit(copying(name="document", schedule=False), wait_s=10)
        assert await numbers(node, "out") == [0, 1, 2, 3]

    on_node(tmp_path, scenario)
