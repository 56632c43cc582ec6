"""Large or stuck work leaves the event loop and the threads to others. These tests never time."""

import asyncio
import threading
import weakref
from collections import Counter

import pytest

import headrace
from headrace_broker.calls import Request
from headrace_broker.endpoint_state import EndpointState
from headrace_broker.faults import FailedError
from headrace_broker.load_balancer import LoadBalancer, Selector
from headrace_broker.memory.budget import MemoryBudget
from headrace_broker.pacing import SLICE, Flow
from headrace_broker.transports import function_threads
from headrace_broker.transports.local import LocalEndpoint
from headrace_engine.storage.sqlite import SqliteStore
from headrace_engine.storage.state_tree import LARGE_BRANCH_ITEMS
from support.world import document, live, open_node

START = "2027-01-01T00:00:00Z"


@pytest.mark.virtual_time
async def test_an_iteration_takes_only_a_few_steps_of_a_burst():
    taken = []
    Flow("burst").run(taken.append(n) for n in range(4 * SLICE))
    before = len(taken)
    await asyncio.sleep(0)
    assert 0 < len(taken) - before <= 32


@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.virtual_time
async def test_a_large_branch_is_deleted_by_a_small_transaction(tmp_path, monkeypatch, is_nested):
    sizes = []
    commit = SqliteStore.commit

    async def counting_commit(store, changes):
        sizes.append(len(changes.entries))
        await commit(store, changes)

    async with open_node(tmp_path, START) as node:
        engine = node.engine
        tree = await engine.load_tree("owner")
        for n in range(4 * LARGE_BRANCH_ITEMS):
            branch = tree.child("big").child(str(n % 50)) if is_nested else tree.child("big")
            branch.set(str(n), n)
        tree.child("bigger").set("kept", 1)
        await engine.journal.durable()
        monkeypatch.setattr(SqliteStore, "commit", counting_commit)

        tree.child("big").set("pending", 2)
        tree.drop("big")
        tree.child("big").set("0", 3)
        await engine.journal.durable()
        assert max(sizes) <= LARGE_BRANCH_ITEMS + 10
        loaded = await engine.load_tree("owner")
        values = {key: part.get(key, int) for part in loaded.walk() for key in list(part.values)}
        assert values == {"kept": 1, "0": 3}


@pytest.mark.virtual_time
async def test_calls_learn_in_slices_that_the_last_endpoint_has_gone():
    balancer = LoadBalancer()
    state = EndpointState("only", LocalEndpoint("local://s", headrace.Service("s")), capacity=1)
    balancer.add(state)
    assert balancer.take(Selector(), 0.0)
    calls = [
        asyncio.create_task(balancer.enqueue(Selector(), 0, "run", lambda grant: grant))
        for _ in range(8 * SLICE)
    ]
    await asyncio.sleep(1)
    balancer.remove(state)
    left = len(calls)
    while left:
        await asyncio.sleep(0)
        assert left - balancer.queue.size <= 2 * SLICE
        left = balancer.queue.size
    assert await asyncio.gather(*calls) == [None] * len(calls)


STARTING = document(
    '<pipeline from="in"><start workflow="w" key="i"/></pipeline>',
    more='<workflow name="w"><composition><wait for="1s"/></composition></workflow>',
)


@pytest.mark.parametrize("command", [None, "stop", "cancel", "restart"])
def test_child_runs_wait_while_memory_is_short_and_none_is_lost(tmp_path, monkeypatch, command):
    children = []
    is_short = True
    monkeypatch.setattr(MemoryBudget, "is_short", lambda _: is_short and bool(children))

    async def finish(node):
        nonlocal is_short
        is_short = False
        await asyncio.sleep(10)
        return Counter(await node.engine.store.count_runs_by_state())["finished"]

    async def scenario(node):
        parent = (await node.submit(STARTING))["id"]
        node.runs.new_children.add(children.append)
        await node.streams.publish("in", b"".join(b'{"i": %d}\n' % i for i in range(150)))
        await asyncio.sleep(3)
        assert 0 < len(children) < 150
        if command == "restart":
            return None
        if command:
            await node.command(parent, command)
            await asyncio.sleep(1)
        if command == "stop":
            assert (await node.run(parent))["state"] == "stopped"
            await node.command(parent, "resume")
        return await finish(node)

    finished = live(tmp_path, START, scenario)
    if command == "restart":
        finished = live(tmp_path, START, finish)
    assert finished == 150


async def test_cancelling_a_run_ends_its_function_that_spins(tmp_path, monkeypatch):
    monkeypatch.setattr(function_threads, "ABANDONED_MAX_S", 0)
    began, ended, give_up = threading.Event(), threading.Event(), threading.Event()
    service = headrace.Service("s")

    @service.operation
    def spin():
        try:
            began.set()
            while not give_up.is_set():
                pass
        finally:
            ended.set()

    @service.operation
    def one():
        return 1

    async with headrace.embed(tmp_path, {"s": service}) as node:
        try:
            run = await node.submit(document('<invoke service="s" operation="spin"/>'))
            await asyncio.to_thread(began.wait, 20)
            await node.command(run["id"], "cancel")
            assert await asyncio.to_thread(ended.wait, 20)
        finally:
            give_up.set()
        run = await node.submit(document('<invoke service="s" operation="one"/>'))
        assert (await node.run(run["id"], 20))["state"] == "finished"


async def test_an_operation_that_hangs_uses_up_only_its_own_threads(monkeypatch):
    monkeypatch.setattr(function_threads, "RUNNING_MAX", 2)
    began, released = threading.Semaphore(0), threading.Event()
    service = headrace.Service("s")

    @service.operation
    def hang():
        began.release()
        released.wait()

    @service.operation
    def one():
        return 1

    def call(operation):
        return endpoint.send(Request("invoke", operation, {}, "key", "trace"), "")

    endpoint = LocalEndpoint("local://s", service)
    try:
        for _ in range(2):
            hanging = asyncio.create_task(call("hang"))
            assert await asyncio.to_thread(began.acquire, timeout=20)
            hanging.cancel()
        with pytest.raises(FailedError, match="2 of its calls are still running"):
            await call("hang")
        assert await call("one") == 1
    finally:
        released.set()


class Value(dict):
    """A value that can be referred to weakly."""


@pytest.mark.virtual_time
async def test_the_tree_of_a_run_that_leaves_memory_is_freed_over_many_iterations(tmp_path):
    async with open_node(tmp_path, START) as node:
        run = node.runs.live[(await node.submit(document('<wait for="1s"/>')))["id"]]
        alive = weakref.WeakValueDictionary()
        for n in range(20_000):
            run.tree.child("large").values[str(n)] = alive[n] = Value()
        await node.runs.settled(run)
        del run
        counts = [len(alive)]
        for _ in range(100):
            await asyncio.sleep(0)
            counts.append(len(alive))
        assert counts[-1] == 0
        assert len(set(counts)) > 3
