"""Pipelines, streams and runs take fair turns on the worker threads."""

import asyncio
import threading
from contextlib import aclosing, asynccontextmanager

import pytest

import headrace
from headrace_engine.fair_queue import Account, FairQueue
from headrace_engine.streaming import replies
from headrace_engine.workers import ACCOUNT, SPARE_WORKERS, WORKERS, WorkerPool
from support.world import document

PATIENCE_S = 30


def serve(queue, count):
    """Run so many jobs, each of which is its own length in seconds."""
    served = []
    for _ in range(count):
        grant = queue.take_next()
        queue.settle(grant, grant.job)
        served.append(grant.job)
    return served


def backlog(queue, job_s, count):
    account = Account()
    for _ in range(count):
        queue.add(job_s, account)
    return account


def test_a_small_job_goes_before_the_backlogs_of_busy_accounts():
    queue = FairQueue()
    for _ in range(5):
        backlog(queue, 0.5, 20)
    serve(queue, 12)
    backlog(queue, 0.001, 3)
    assert serve(queue, 3) == [0.001] * 3


def test_accounts_get_equal_time_whatever_the_length_of_their_jobs():
    queue = FairQueue()
    backlog(queue, 0.1, 1000)
    backlog(queue, 0.01, 1000)
    assert serve(queue, 550).count(0.1) == pytest.approx(50, abs=2)


def test_an_account_saves_nothing_up_while_it_is_idle():
    queue = FairQueue()
    backlog(queue, 0.1, 200)
    serve(queue, 100)
    backlog(queue, 0.11, 100)
    assert serve(queue, 20).count(0.1) == pytest.approx(10, abs=2)


def test_one_very_long_job_is_soon_forgiven():
    queue = FairQueue()
    account = backlog(queue, 600, 1)
    serve(queue, 1)
    backlog(queue, 0.5, 1000)
    queue.add(0.001, account)
    assert 0.001 in serve(queue, 10)


def test_only_a_short_job_of_an_account_with_none_running_goes_out_of_turn():
    queue = FairQueue()
    backlog(queue, 1.0, 5)
    serve(queue, 1)
    backlog(queue, 0.001, 2)
    assert queue.take_shortest(0.1).job == 0.001
    assert queue.take_shortest(0.1) is None


def run_for(account, pool, job, *args):
    with ACCOUNT.set(account):
        return pool.run(job, *args)


@asynccontextmanager
async def pool_with_threads_held(count):
    """Yield a pool in which so many accounts each hold a thread, and the event that frees those."""
    free = threading.Event()
    started = asyncio.Semaphore(0)
    loop = asyncio.get_running_loop()

    def hold():
        loop.call_soon_threadsafe(started.release)
        free.wait()

    async with asyncio.timeout(PATIENCE_S), aclosing(WorkerPool()) as pool:
        try:
            for _ in range(count):
                run_for(Account(), pool, hold)
                await started.acquire()
            yield pool, free
        finally:
            free.set()


async def test_a_small_job_runs_while_long_jobs_hold_all_threads_but_one_spare():
    async with pool_with_threads_held(WORKERS + SPARE_WORKERS - 1) as (pool, _):
        small = Account()
        assert [await run_for(small, pool, abs, -n) for n in range(3)] == [0, 1, 2]
        with pytest.raises(ZeroDivisionError):
            await run_for(small, pool, divmod, 1, 0)


async def test_a_job_waits_once_the_spares_are_held_too_and_never_starts_if_it_is_cancelled():
    ran = []
    async with pool_with_threads_held(WORKERS + SPARE_WORKERS) as (pool, free):
        cancelled = run_for(Account(), pool, ran.append, "cancelled")
        wanted = run_for(Account(), pool, ran.append, "wanted")
        await asyncio.sleep(0.1)
        assert not ran
        cancelled.cancel()
        free.set()
        await wanted
    assert ran == ["wanted"]


async def test_closing_cancels_the_jobs_that_wait():
    async with pool_with_threads_held(WORKERS + SPARE_WORKERS) as (pool, free):
        waiting = pool.run(int)
        closing = asyncio.create_task(pool.aclose())
        await asyncio.wait([waiting])
        free.set()
        await closing
        assert waiting.cancelled()


async def test_a_pipeline_and_publishing_go_on_while_other_pipelines_hold_the_threads(
    tmp_path, monkeypatch
):
    free = threading.Event()
    started = asyncio.Semaphore(0)
    loop = asyncio.get_running_loop()
    row_hashes = replies.row_hashes

    def long_job(rows):
        loop.call_soon_threadsafe(started.release)
        free.wait()
        return row_hashes(rows)

    monkeypatch.setattr(replies, "row_hashes", long_job)
    service = headrace.Service("s")
    service.operations["o"] = lambda rows: rows
    stage = '<invoke service="s" operation="o"/>'
    busy = "".join(f'<pipeline from="busy" to="o{n}">{stage}</pipeline>' for n in range(WORKERS))
    small = """<pipeline from="in" until="caught-up"><derive name="b">md5(a)</derive></pipeline>"""
    async with headrace.embed(tmp_path, {"s": service}) as node, asyncio.timeout(PATIENCE_S):
        try:
            await node.submit(document(f"<parallel>{busy}</parallel>"))
            await node.streams.publish("busy", b'{"a": 1}\n')
            for _ in range(WORKERS):
                await started.acquire()
            await node.streams.publish("in", b'{"a": "text"}\n' * 5000)
            run = await node.submit(document(small).replace("<dscl>", '<dscl name="small">'))
            assert (await node.run(run["id"], wait_s=PATIENCE_S))["state"] == "finished"
        finally:
            free.set()
