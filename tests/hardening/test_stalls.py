"""A burst of work is spread over many iterations of the event loop. These tests count, and never time."""

import asyncio
import gc
import weakref
from collections import Counter
from contextlib import contextmanager, suppress

import pytest

from headrace.collector import PauseLimiter
from headrace_broker.faults import failed
from headrace_broker.pacing import SLICE, Flow
from headrace_engine.storage.journal import LARGE_TRANSACTION_ROWS
from headrace_engine.storage.sqlite import SqliteStore
from headrace_engine.tasks import HaltedError, Scope
from headrace_engine.virtual_time import VirtualTimeLoop
from support.world import CrashError, document, live

TURNS = 8 * SLICE
STEPS_MAX = 5 * SLICE
"""Two slices, of the work that is taken at once and of that which was queued, and some leeway."""
START = "2027-01-01T00:00:00Z"


def fan_out(body, turns=TURNS, more=""):
    return f'<loop over="range({turns})" as="i" concurrency="{turns}" {more}>{body}</loop>'


CALL = '<invoke service="s" operation="o"><parameter name="i" variable="i"/></invoke>'


@pytest.fixture
def busiest(monkeypatch):
    """Give a function that returns the most task steps that one iteration of the event loop has had."""
    steps = Counter()
    iteration = 0
    run_once = VirtualTimeLoop._run_once
    call_soon = VirtualTimeLoop.call_soon

    def counting_run_once(loop):
        nonlocal iteration
        iteration += 1
        run_once(loop)

    def counting_call_soon(loop, callback, *args, context=None):
        steps[iteration] += isinstance(getattr(callback, "__self__", None), asyncio.Task)
        return call_soon(loop, callback, *args, context=context)

    monkeypatch.setattr(VirtualTimeLoop, "_run_once", counting_run_once)
    monkeypatch.setattr(VirtualTimeLoop, "call_soon", counting_call_soon)
    return lambda: max(steps.values())


def called(world):
    return sorted(call.body["i"] for call in world.calls)


def test_turns_start_wake_and_call_in_slices_and_no_time_passes_between_those(world, busiest):
    world.serve("s", lambda call: None)
    run = world.run(document(fan_out(f'<wait for="1m"/>{CALL}')))
    assert run["state"] == "finished"
    assert called(world) == list(range(TURNS))
    assert {round(call.at) for call in world.calls} == {60}
    assert busiest() <= STEPS_MAX


def test_nested_loops_share_the_slices(world, busiest):
    inner = fan_out('<wait for="1m"/>', 40).replace('as="i"', 'as="j"')
    assert world.run(document(fan_out(inner, 40)))["state"] == "finished"
    assert busiest() <= STEPS_MAX


def test_turns_resume_in_slices_after_a_crash(world, busiest):
    world.serve("s", lambda call: None)
    text = document(fan_out(f'<wait for="1m"/>{CALL}'))
    with pytest.raises(CrashError):
        world.run(text, crash_when=lambda: asyncio.get_running_loop().time() >= 60)
    assert world.run(text)["state"] == "finished"
    assert set(called(world)) == set(range(TURNS))
    assert busiest() <= STEPS_MAX


def test_a_failure_halts_the_other_turns_in_slices(world, busiest):
    def refuse(call):
        raise failed("rejected", "no")

    world.serve("s", refuse)
    failing = '<sequence><wait for="1m"/><invoke service="s" operation="o"/></sequence>'
    run = world.run(document(f"<parallel>{fan_out('<wait for="1h"/>')}{failing}</parallel>"))
    assert run["state"] == "failed"
    assert world.elapsed < 3600
    assert busiest() <= STEPS_MAX


def test_a_turn_that_is_yet_to_be_cancelled_makes_no_call(world, busiest):
    """The timeout falls due just before the waits, so most turns wake before they are cancelled."""
    world.serve("s", lambda call: None)
    loop = fan_out(f'<wait for="1m"/>{CALL}')
    run = world.run(document(f'<sequence timeout="1m">{loop}</sequence>'))
    assert run["error"]["kind"] == "timeout"
    assert not world.calls
    assert busiest() <= STEPS_MAX


def test_a_burst_waits_for_the_journal_so_that_transactions_stay_small(world, monkeypatch):
    sizes = []
    commit = SqliteStore.commit

    async def slow_commit(store, changes):
        sizes.append(len(changes.entries))
        await asyncio.sleep(1)
        await commit(store, changes)

    monkeypatch.setattr(SqliteStore, "commit", slow_commit)
    run = world.run(document(fan_out('<wait for="1h"/>', LARGE_TRANSACTION_ROWS + 1000)))
    assert run["state"] == "finished"
    assert max(sizes) <= LARGE_TRANSACTION_ROWS + STEPS_MAX


@pytest.mark.virtual_time
async def test_a_burst_delays_only_its_own_queue():
    order = []
    Flow("burst").run(order.append("burst") for _ in range(TURNS))
    await Flow("other").complete(order.append("other") for _ in range(3))
    assert order.count("other") == 3
    assert order.count("burst") <= STEPS_MAX


@contextmanager
def collecting_with(limiter):
    gc.callbacks.append(limiter)
    try:
        yield
    finally:
        gc.callbacks.remove(limiter)
        gc.unfreeze()


def test_survivors_of_a_slow_collection_are_passed_over_until_they_are_thawed():
    class Cycle:
        pass

    now = 0.0
    cycle = Cycle()
    cycle.itself = cycle
    alive = weakref.ref(cycle)
    with collecting_with(PauseLimiter(slow_s=0, clock=lambda: now)):
        gc.collect()
        del cycle
        gc.collect()
        assert alive()
        now = 601.0
        gc.collect()
        assert not alive()


STARTING = document(
    '<pipeline from="in"><start workflow="w" key="i"><parameter name="i" expr="i"/></start></pipeline>',
    more=f'<workflow name="w"><variables><variable name="i"/></variables><composition>{CALL}</composition></workflow>',
)


def test_a_burst_of_children_starts_in_slices_and_each_once_despite_crashes(world, busiest):
    world.serve("s", lambda call: None)
    numbers = list(range(6 * SLICE))
    world.feed("in", [{"i": i} for i in numbers])

    def is_amid_the_burst():
        return hasattr(world, "job") and len(world.job.runtime.scheduler.live) > 1

    commits_amid = iter([False, True])
    with pytest.raises(CrashError):
        world.run(STARTING, crash_when=lambda: is_amid_the_burst() and next(commits_amid))
    world.run(STARTING)
    assert world.job.is_complete
    assert sorted({call.key: call.body["i"] for call in world.calls}.values()) == numbers
    assert busiest() <= STEPS_MAX


def test_a_parent_that_is_cancelled_amid_a_burst_still_starts_all_its_children(tmp_path):
    async def scenario(node):
        parent = (await node.submit(STARTING.replace(CALL, "")))["id"]
        has_child = asyncio.Event()
        node.runs.new_children.add(lambda child: has_child.set())

        async def cancel():
            await has_child.wait()
            await node.runs.cancel(node.runs.live[parent])

        body = b"".join(b'{"i": %d}\n' % i for i in range(3 * SLICE))
        await asyncio.gather(cancel(), node.streams.publish("in", body))
        await node.runs.until_idle()
        return await node.engine.store.count_runs_by_state()

    assert live(tmp_path, START, scenario) == {"cancelled": 1, "finished": 3 * SLICE}


@pytest.mark.virtual_time
async def test_a_halted_task_is_freed_without_the_cycle_collector():
    scope = Scope()

    async def wait(held):
        with suppress(HaltedError):
            await scope.sleep(60)

    held = asyncio.Event()
    alive = weakref.ref(held)
    task = asyncio.create_task(wait(held))
    del held
    await asyncio.sleep(1)
    scope.halt()
    await task
    assert not alive()
