"""An operator's commands take account of a batch that is partly committed."""

import asyncio
import json

import pytest

import headrace
from headrace.node.documents import BATCH_WAIT_S
from headrace_engine.growth_quota import SizeLimits
from headrace_engine.runtime.change import PartlyCommittedError, RereadError
from headrace_engine.streaming.sql_operator import SqlOperator
from headrace_engine.workflow.lifecycle import ConflictError
from support.catalog import numbers
from support.dying import Host
from support.world import document, open_node

pytestmark = pytest.mark.virtual_time

START = "2026-03-01T00:00Z"
EVENTS = "".join(json.dumps({"n": n, "s": "b" * 2000, "l": [1, 2, 3, 4]}) + "\n" for n in range(10))
ONCE = sorted([*range(10)] * 4)
ADD = '<derive activityID="add" name="n">n + 100</derive>'
ADDED = [n + 100 for n in ONCE]
CUT = '<unnest activityID="cut" column="l"/>'
CALL = '<invoke activityID="call" service="s" operation="slow"/>'
AUDIT = '<emit activityID="audit" to="audit"/>'
LAST_RUN = 'start="last-run" until="caught-up"'


def stopping(at):
    """Return a stage that stops the run at the row `at`."""
    return f"""<derive activityID="check" name="ok">case when n % 100 >= {at} then s::int end
      <exceptionHandler><suspend/></exceptionHandler></derive>"""


STOP = stopping(7)
MENDED = stopping(99)


def doc(stages, attributes='until="caught-up"'):
    pipeline = f'<pipeline activityID="p" from="in" to="out" {attributes}>{stages}</pipeline>'
    return document(pipeline).replace("<dscl>", '<dscl name="d">')


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    monkeypatch.setattr(SizeLimits, "within", lambda _: SizeLimits(20_000, 100_000, 200_000))


async def applied(node, text, **how):
    """Apply a document, resume its run if that is stopped, and return the run once it is at rest."""
    run_id = (await node.documents.apply("d", text, **how))["run"]
    if (await node.queries.run(run_id, 0))["state"] == "stopped":
        await node.command(run_id, "resume")
    return await node.queries.run(run_id, 60)


async def interrupted(node, text):
    await node.streams.publish("in", EVENTS.encode())
    run = await applied(node, text)
    assert run["state"] == "stopped"
    assert 0 < len(await numbers(node, "out")) < len(ONCE)
    return run


async def test_only_the_cut_stage_and_later_ones_may_change(tmp_path):
    refused = [
        CUT + ADD,
        ADD,
        CUT,
        ADD + AUDIT + CUT,
        ADD.replace("100", "200") + CUT,
        f"{ADD}<sequence>{CUT}</sequence>",
        f'{ADD}<condition><when test="n > 0">{CUT}</when></condition>',
        ADD + CUT + '<invoke service="s" operation="slow" each="all"/>',
    ]
    async with open_node(tmp_path, START, slow_service(0)) as node:
        run = await interrupted(node, doc(ADD + CUT + STOP))
        for stages in refused:
            text = doc(stages + MENDED)
            assert (await node.documents.apply("d", text, dry_run=True))["action"] == "refused"
            with pytest.raises(PartlyCommittedError, match="try again when the batch has finished"):
                await node.documents.apply("d", text, force=True)
            with pytest.raises(PartlyCommittedError):
                await node.commands.change(run["id"], text, {})
        edited = CUT.replace("/>", ' as="x"/>')
        assert (await applied(node, doc(ADD + edited + MENDED)))["state"] == "finished"
        assert await numbers(node, "out") == ADDED


async def test_an_earlier_stage_may_be_edited_if_it_is_reset(tmp_path):
    async with open_node(tmp_path, START) as node:
        await interrupted(node, doc(AUDIT + CUT + STOP))
        text = doc(AUDIT.replace('to="audit"', 'to="other"') + CUT + MENDED)
        with pytest.raises(PartlyCommittedError, match="--reset audit"):
            await applied(node, text)
        await applied(node, text, reset=["audit"])
        assert await numbers(node, "other") == list(range(10))
        assert await numbers(node, "out") == ONCE


async def test_a_batch_that_is_cut_but_has_committed_nothing_takes_any_change(tmp_path):
    async with open_node(tmp_path, START) as node:
        await node.streams.publish("in", EVENTS.encode())
        assert (await applied(node, doc(CUT + stopping(0))))["state"] == "stopped"
        await applied(node, doc(ADD + CUT + MENDED))
        assert await numbers(node, "out") == ADDED


async def test_a_reset_of_the_pipeline_in_its_first_batch_needs_force(tmp_path):
    async with open_node(tmp_path, START) as node:
        await interrupted(node, doc(ADD + CUT + STOP))
        before = await numbers(node, "out")
        text = doc(CUT + MENDED)
        with pytest.raises(RereadError):
            await applied(node, text, reset=["p"])
        await applied(node, text, reset=["p"], force=True)
        assert await numbers(node, "out") == before + ONCE


def slow_service(delay_s):
    service = headrace.Service("s")

    @service.operation
    async def slow(rows):
        await asyncio.sleep(delay_s)
        return rows

    return {"s": service}


@pytest.mark.parametrize("is_in_time", [True, False])
async def test_a_running_batch_finishes_under_the_document_that_it_began_with(tmp_path, is_in_time):
    delay_s = BATCH_WAIT_S / (12 if is_in_time else 3)  # There are five to ten parts.
    async with open_node(tmp_path, START, slow_service(delay_s)) as node:
        await node.streams.publish("in", EVENTS.encode())
        await node.documents.apply("d", doc(ADD + CUT + CALL, ""))
        await asyncio.sleep(1.5 * delay_s)
        assert 0 < len(await numbers(node, "out")) < len(ONCE)
        text = doc(CUT + ADD + ADD.replace('"add"', '"more"') + CALL, "")
        if is_in_time:
            await node.documents.apply("d", text)
        else:
            with pytest.raises(PartlyCommittedError):
                await node.documents.apply("d", text)
        await node.streams.publish("in", b'{"n": 50, "s": "", "l": [1]}\n')
        await asyncio.sleep(12 * delay_s)
        assert await numbers(node, "out") == [*ADDED, 250 if is_in_time else 150]


async def test_a_change_that_waits_for_a_batch_starts_no_run_if_its_own_ends(tmp_path):
    async with open_node(tmp_path, START, slow_service(1)) as node:
        await node.streams.publish("in", EVENTS.encode())
        first = await node.documents.apply("d", doc(ADD + CUT + CALL))
        await asyncio.sleep(1.5)
        change = asyncio.create_task(node.documents.apply("d", doc(CUT + ADD + CALL)))
        await asyncio.sleep(0.1)
        await node.command(first["run"], "cancel")
        with pytest.raises(ConflictError, match="has ended while the change waited"):
            await change


async def test_a_later_run_must_be_able_to_finish_the_batch_that_it_inherits(tmp_path):
    async with open_node(tmp_path, START) as node:
        first = await interrupted(node, doc(AUDIT + ADD + CUT + STOP, LAST_RUN))
        await node.command(first["id"], "cancel")
        assert await numbers(node, "audit") == []
    async with open_node(tmp_path, "2026-03-01T00:10Z") as node:
        swapped = doc(AUDIT + CUT + ADD + MENDED, LAST_RUN)
        with pytest.raises(PartlyCommittedError):
            await node.documents.apply("d", swapped)
        with pytest.raises(PartlyCommittedError):
            await node.submit(swapped)
        with pytest.raises(PartlyCommittedError):
            await node.commands.rerun(first["id"], swapped)
        edited = AUDIT.replace('to="audit"', 'to="other"')
        await applied(node, doc(edited + ADD + CUT + MENDED, LAST_RUN), reset=["audit"])
        assert await numbers(node, "out") == ADDED
        assert await numbers(node, "other") == list(range(10))


async def test_a_run_made_before_the_batch_was_cut_fails_if_it_cannot_finish_it(tmp_path):
    async with open_node(tmp_path, START) as node:
        later = await node.submit(doc(CUT + ADD + MENDED, LAST_RUN), start=False)
        await node.streams.publish("in", EVENTS.encode())
        first = await node.submit(doc(ADD + CUT + STOP, LAST_RUN), wait_s=60)
        await node.command(first["id"], "cancel")
        await node.command(later["id"], "start")
        run = await node.queries.run(later["id"], 60)
        assert "must keep their places" in run["error"]["message"]
        await node.commands.change(later["id"], doc(ADD + CUT + MENDED, LAST_RUN), {})
        await node.command(later["id"], "resume")
        await node.queries.run(later["id"], 60)
        assert await numbers(node, "out") == ADDED


@pytest.mark.parametrize(("fatal", "state"), [([3, 7], "finished"), ([7] * 9, "stopped")])
def test_deaths_count_against_a_batch_only_in_the_same_part(tmp_path, monkeypatch, fatal, state):
    host = Host(tmp_path)
    left = list(fatal)
    process = SqlOperator.process

    async def dying(self, changelog, transaction):
        if left and left[0] in changelog.rows["n"].to_pylist():
            del left[0]
            host.die()
        return await process(self, changelog, transaction)

    async def publish(node):
        await node.streams.publish("in", EVENTS.encode())
        await node.submit(doc(CUT + MENDED))

    monkeypatch.setattr(SqlOperator, "process", dying)
    assert host.live(first=publish) is None
    runs, _ = host.live_until_stable()
    assert runs == {"d": state}
    assert host.deaths in (2, 3)  # After a start the parts are smaller, so one more may commit.
