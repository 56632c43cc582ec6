"""Jobs of worker processes share the memory budget, and long ones leave room for the others."""

import asyncio
from contextlib import AsyncExitStack

import pytest

from headrace_broker.memory import usage
from headrace_broker.memory.budget import MemoryBudget
from headrace_engine import process_pool, processes
from headrace_engine.process_pool import ProcessPool
from headrace_engine.processes import IdleWorkers, WorkerKind
from headrace_engine.tasks import HaltedError, Scope

MIB = 2**20
KIND = WorkerKind("none")


class Stub:
    """Stands for a worker process, as these tests are about who gets one, and when."""

    is_alive = True
    size_bytes = 50 * MIB

    def __init__(self, kind):
        self.kind = kind

    async def exchange(self, talk):
        pass

    def memory_bytes(self):
        return self.size_bytes

    def kill(self):
        self.is_alive = False


@pytest.fixture
def memory():
    return MemoryBudget(1024 * MIB).workers


@pytest.fixture
def pool(memory, monkeypatch):
    monkeypatch.setattr(usage, "own_bytes", lambda: 0)  # That would be pytest's.
    monkeypatch.setattr(process_pool, "WorkerProcess", Stub)
    monkeypatch.setattr(process_pool, "idle_workers", IdleWorkers())
    return ProcessPool(memory)


class Job:
    """Holds a lease from when it gets one until it is ended."""

    def __init__(self, pool, is_long, client="a"):
        self.lease = None
        self._task = asyncio.create_task(self._hold(pool.lease(KIND, 2**30, is_long, client)))

    async def _hold(self, leasing):
        async with leasing as self.lease:
            await asyncio.Event().wait()

    async def end(self):
        self._task.cancel()
        await settle()


async def settle():
    for _ in range(10):
        await asyncio.sleep(0)


async def test_long_jobs_leave_room_for_a_first_try_and_all_stay_within_the_share(pool, memory):
    long, next_long, small, next_small = (Job(pool, each) for each in (True, True, False, False))
    await settle()
    assert (long.lease.allowance_bytes // MIB, small.lease.allowance_bytes // MIB) == (289, 120)
    assert not next_long.lease
    assert not next_small.lease
    assert memory.held_bytes <= memory.size_bytes
    await long.end()
    await small.end()
    assert next_long.lease
    assert next_small.lease
    await next_long.end()
    await next_small.end()
    assert memory.held_bytes == 0


async def test_first_tries_that_keep_coming_do_not_starve_a_long_job(pool):
    smalls = [Job(pool, False) for _ in range(9)]
    await settle()
    long = Job(pool, True)
    await settle()
    await smalls[0].end()
    await smalls[1].end()
    assert long.lease
    assert not smalls[3].lease


async def test_a_client_with_many_jobs_does_not_keep_another_waiting_behind_all(pool):
    many = [Job(pool, True, "busy") for _ in range(6)]
    await settle()
    other = Job(pool, True, "other")
    await asyncio.sleep(0.05)  # The first job is charged for at least this long.
    await many[0].end()
    assert other.lease


async def test_a_job_leaves_the_queue_when_its_scope_halts(pool):
    running = Job(pool, True)
    await settle()
    scope = Scope()
    waiting = asyncio.create_task(pool.lease(KIND, 2**30, True, scope=scope).__aenter__())
    await settle()
    scope.halt()
    await settle()
    assert isinstance(waiting.exception(), HaltedError)
    following = Job(pool, True)
    await running.end()
    assert following.lease


async def test_a_job_that_is_cancelled_while_it_waits_takes_no_turn(pool):
    first, second, third = (Job(pool, True) for _ in range(3))
    await settle()
    await second.end()
    await first.end()
    assert third.lease
    assert not second.lease


async def test_a_slow_first_try_goes_on_unless_it_is_in_the_way(pool):
    long, slow = Job(pool, True), Job(pool, False)
    await settle()
    assert pool.may_overstay(slow.lease)
    waiting = Job(pool, False)
    await settle()
    assert not pool.may_overstay(slow.lease)
    await long.end()
    assert pool.may_overstay(slow.lease)
    assert waiting.lease


@pytest.mark.parametrize(("size_mib", "is_kept"), [(90, True), (91, False)])
async def test_a_worker_that_has_grown_is_not_kept(pool, size_mib, is_kept):
    async with pool.lease(KIND, 2**30, True) as first:
        first.worker.size_bytes = size_mib * MIB
        first.is_reusable = True
    async with pool.lease(KIND, 2**30, False) as second:
        assert (second.worker is first.worker) == first.worker.is_alive == is_kept


async def test_idle_workers_give_way_to_a_long_job_and_to_a_shortage(pool, monkeypatch):
    async with AsyncExitStack() as stack:
        leases = [await stack.enter_async_context(pool.lease(KIND, 2**30, False)) for _ in "abc"]
        for lease in leases:
            lease.worker.size_bytes = 80 * MIB
            lease.is_reusable = True

    def alive_count():
        return sum(lease.worker.is_alive for lease in leases)

    assert alive_count() == 3
    async with pool.lease(WorkerKind("other"), 2**30, True):
        assert alive_count() == 2
    monkeypatch.setattr(processes, "_IN_USE_S", 600)
    usage.reclaim()
    assert alive_count() == 1
    monkeypatch.setattr(processes, "_IN_USE_S", -1)
    usage.reclaim()
    assert alive_count() == 0
