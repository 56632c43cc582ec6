"""Faults against promises 2 and 9 that operating a server has shown, each in a few commands.

A test that is marked `still_there` holds a fault that has yet to be mended. Once it is mended, the
test fails until its mark is removed. Then also remove what keeps test_operations.py from meeting
that fault: search tests/ for the test's name.
"""

import asyncio
import shutil
from collections import Counter
from contextlib import suppress

import pytest

from headrace.cli import maintenance
from headrace_engine.workflow.lifecycle import ConflictError
from support.catalog import doc, numbers, on_node, publish
from support.operations.commands import back_up
from support.operations.outside import Files, Service
from support.world import CrashError, live

COPY = '<pipeline activityID="p" from="in" to="out">{}</pipeline>'
HOLDING = doc('<createService service="s"/><wait for="1d"/>', name="d")
START = "2026-03-01T00:00Z"

still_there = pytest.mark.xfail(strict=True, raises=AssertionError, reason="a known fault")


@still_there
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
    text = doc(COPY.format(""), name="d")
    edited = doc(COPY.format('<filter where="n >= 0"/>'), name="d")
    arguments = {"rerun": ["d"], "submit": [text], "apply": ["d", edited]}

    async def scenario(node):
        await node.apply("d", text)
        await publish(node, "in", 2)
        await node.command("d", halt)
        await node.run("d", 10)
        with suppress(ConflictError):
            await getattr(node, command)(*arguments[command])
        await asyncio.sleep(5)
        assert await numbers(node, "out") == [0, 1]

    on_node(tmp_path, scenario)


@still_there
def test_a_cancelled_run_is_not_deleted_before_its_instances_are_destroyed(tmp_path):
    service = Service(lambda verb: 3 if verb == "destroy" else 0)

    async def cancel(node):
        service.register(node)
        await node.submit(HOLDING)
        await asyncio.sleep(1)
        await node.command("d", "cancel")
        raise CrashError

    async def crash_again(node):
        service.register(node)
        await asyncio.sleep(1)
        raise CrashError

    async def rest(node):
        service.register(node)
        await asyncio.sleep(60)

    for start, scenario in (START, cancel), ("2026-03-01T02:00Z", crash_again):
        with suppress(CrashError):
            live(tmp_path, start, scenario, retain_runs_s=3600)
    live(tmp_path, "2026-03-01T02:01Z", rest, retain_runs_s=3600)
    assert service.instances == set()


@still_there
def test_an_instance_that_is_being_made_at_a_cancel_is_destroyed_or_reported(tmp_path):
    service = Service(lambda verb: 3)

    async def scenario(node):
        service.register(node)
        await node.submit(HOLDING)
        await asyncio.sleep(1)
        await node.command("d", "cancel")
        await asyncio.sleep(60)
        assert not service.instances or list(node.engine.incidents)

    live(tmp_path, START, scenario)


@still_there
def test_lines_that_a_restore_doubles_in_a_sink_are_reported(tmp_path):
    files = Files(tmp_path)
    streams = '<stream name="in" source="in"/><stream name="out" sink="out"/>'

    async def before(node):
        await node.apply("d", doc(COPY.format(""), streams, "d"))
        files.append("in", 1)
        await asyncio.sleep(5)
        await back_up(node, tmp_path / "backup.tar")
        files.append("in", 1)
        await asyncio.sleep(5)

    async def after(node):
        await asyncio.sleep(5)
        assert files.delivered() == Counter([0, 1]) or list(node.engine.incidents)

    live(tmp_path, START, before, config=files.config)
    shutil.rmtree(tmp_path / "data")
    asyncio.run(maintenance.restore(tmp_path / "backup.tar", tmp_path / "data", None, False))
    live(tmp_path, "2026-03-01T01:00Z", after, config=files.config)
