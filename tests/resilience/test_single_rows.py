"""Where bad rows are common, a Python service gets many single rows in one request."""

import asyncio
from collections import Counter
from contextlib import asynccontextmanager

import pytest
from aiohttp.test_utils import TestServer as Listener
from aiohttp.test_utils import unused_port

import headrace
from headrace_broker.calls import Endpoint
from headrace_broker.endpoint_state import EndpointState
from headrace_broker.faults import failed
from headrace_broker.host_server import Server
from headrace_broker.kit import row_calls
from headrace_broker.kit.wire import Kit
from headrace_broker.secrets import Secrets
from headrace_broker.transports.link import hosted
from headrace_broker.transports.local import LocalEndpoint
from headrace_engine.streaming import single_rows
from support import world as worlds
from support.world import CrashError, activity, assert_accounted_for, document, open_node

ROWS = 80


@pytest.fixture(autouse=True)
def unhurried(monkeypatch):
    monkeypatch.setattr(single_rows, "_TIME_MAX_S", 60)


def pipeline(handler=""):
    stage = f'<invoke activityID="call" service="s" operation="o" timeout="10m">{handler}</invoke>'
    return document(f'<pipeline from="in" to="out">{stage}</pipeline>')


class Remote(Endpoint):
    """Stands for a host: the engine takes it for another process, and so records its calls."""

    takes_whole_batches = True
    address = "remote"

    def __init__(self, world, function, is_old=False):
        service = headrace.Service("s")
        service.operations["o"] = function
        self.local = LocalEndpoint("remote", service)
        self.offer = self.local.offer
        self.is_old = is_old
        self.requests = Counter()
        world.serve("s", None)
        world.feed("in", [{"i": i} for i in range(ROWS)])

    async def send(self, request, handle):
        self.requests[request.operation] += 1
        if self.is_old and request.operation == row_calls.OPERATION:
            raise failed("rejected", "there is no such operation")
        return await self.local.send(request, handle)


@pytest.fixture
def serve(world, monkeypatch):
    def serve(function, **options):
        remote = Remote(world, function, **options)
        monkeypatch.setattr(worlds, "Scripted", lambda *_: remote)
        return remote

    return serve


def outcome(world):
    passed = [row["i"] for row in world.rows("out")]
    return passed, [letter["record"]["i"] for letter in world.rows("dead_letters")]


EVEN_AND_ODD = [*range(0, ROWS, 2)], [*range(1, ROWS, 2)]


@pytest.mark.parametrize("is_old", [False, True])
def test_each_row_gets_its_own_key_and_its_retries_in_order(world, serve, is_old):
    seen = []

    async def function(rows):
        call = headrace.current_call()
        if len(rows) == 1:
            seen.append((rows[0]["i"], call.attempt, call.idempotency_key))
        is_flaky = rows[0]["i"] == 70 and call.attempt < 3
        if is_flaky or any(row["i"] % 2 for row in rows):
            raise ValueError("odd")
        return rows

    remote = serve(function, is_old=is_old)
    run = world.run(pipeline())
    assert outcome(world) == EVEN_AND_ODD
    assert_accounted_for(run)
    attempts = {i: 4 if i % 2 else 1 for i in range(ROWS)} | {70: 3}
    expected = [(i, n) for i in range(ROWS) for n in range(1, attempts[i] + 1)]
    assert [(i, n) for i, n, _ in seen] == expected
    assert len({key for *_, key in seen}) == len({(i, key) for i, _, key in seen}) == ROWS
    assert activity(run, "call")["retries"] == 3 + len(expected) - ROWS
    assert len({letter["reason"] for letter in world.rows("dead_letters")}) == 1
    assert is_old or remote.requests.total() < 130


def test_a_handler_that_skips_is_followed_with_no_retries(world, serve):
    attempts = set()

    async def function(rows):
        attempts.add(headrace.current_call().attempt)
        if any(row["i"] % 2 for row in rows):
            raise ValueError("odd")
        return [row | {"seen": True} for row in rows]

    remote = serve(function)
    world.run(pipeline("<exceptionHandler><skip/></exceptionHandler>"))
    assert [bool(row.get("seen")) for row in world.rows("out")] == [True, False] * (ROWS // 2)
    assert attempts == {1}
    assert remote.requests[row_calls.OPERATION]


def test_an_outage_amid_the_rows_is_waited_out(world, serve):
    async def function(rows):
        if rows[0]["i"] >= 60 and asyncio.get_running_loop().time() < 60:
            raise headrace.Unavailable
        if any(row["i"] % 2 for row in rows):
            raise headrace.Rejected("odd")
        return rows

    serve(function)
    world.run(pipeline())
    assert outcome(world) == EVEN_AND_ODD


def test_a_function_that_comes_to_fail_on_every_row_makes_no_dead_letters_of_them(world, serve):
    is_broken = True

    async def function(rows):
        if any(row["i"] % 2 if row["i"] < 40 else is_broken for row in rows):
            raise headrace.Rejected("no")
        return rows

    remote = serve(function)
    world.feed("in", [{"i": i} for i in range(180)])
    assert world.run(pipeline())["state"] == "failed"
    assert remote.requests[row_calls.OPERATION]
    is_broken = False
    world.run(pipeline())
    assert all(i < 40 for i in outcome(world)[1])
    assert outcome(world)[0][-140:] == [*range(40, 180)]


def test_no_row_gets_a_second_key_after_a_crash(world, serve):
    keys = {}

    async def function(rows):
        if any(row["i"] % 2 for row in rows):
            raise headrace.Rejected("odd")
        for row in rows:
            keys.setdefault(row["i"], []).append(headrace.current_call().idempotency_key)
        return rows

    remote = serve(function)
    with pytest.raises(CrashError):
        world.run(pipeline(), crash_when=lambda: remote.requests[row_calls.OPERATION])
    world.run(pipeline())
    assert outcome(world) == EVEN_AND_ODD
    assert max(map(len, keys.values())) == 2
    assert all(len(set(each)) == 1 for each in keys.values())


@pytest.mark.virtual_time
async def test_after_a_batch_with_many_bad_rows_the_next_is_not_halved(tmp_path):
    sizes = []
    service = headrace.Service("s")

    @service.operation
    async def o(rows):
        sizes.append(len(rows))
        if any(row["i"] % 2 for row in rows):
            raise headrace.Rejected("odd")
        return rows

    async with open_node(tmp_path, "2027-01-01T00:00:00Z", {"s": service}) as node:
        await node.submit(pipeline())
        for _ in range(2):
            sizes.clear()
            await node.streams.publish("in", b"".join(b'{"i":%d}\n' % i for i in range(ROWS)))
            await asyncio.sleep(60)
    assert sizes == [ROWS] + [1] * ROWS


@asynccontextmanager
async def hosting(node, service):
    port = unused_port()
    url = f"http://127.0.0.1:{port}"
    server = Server(service, url, "token", Secrets(["hunter2-secret"]))
    async with Listener(server.application(), port=port):
        endpoint = hosted(
            node.engine.broker.registry.http, url, Kit("token", server.endpoint.offer)
        )
        node.engine.broker.registry.add("s", EndpointState("host", endpoint))
        try:
            yield
        finally:
            await endpoint.close()


async def test_a_host_keeps_the_digits_of_rows_and_hides_its_credentials(tmp_path):
    service = headrace.Service("s")

    @service.operation
    def o(rows):
        if any(row["i"] % 2 for row in rows):
            raise ValueError("the password is hunter2-secret")
        return rows

    async with headrace.embed(tmp_path) as node, hosting(node, service):
        declared = '<streams><stream name="in"><field name="x" type="decimal"/></stream></streams><composition>'
        run = await node.submit(pipeline().replace("<composition>", declared))
        lines = [b'{"i":%d,"x":12345678901234567.891}\n' % i for i in range(ROWS)]
        await node.streams.publish("in", b"".join(lines))
        await node.streams.end("in")
        assert (await node.run(run["id"], 60))["state"] == "finished"
        passed = await read(node, "out")
        letters = await read(node, "dead_letters")
    assert passed.count(b"12345678901234567.891") == ROWS // 2
    assert letters.count(b"ValueError") == ROWS // 2
    assert b"hunter2" not in letters


async def read(node, stream):
    return b"".join([part async for part in node.streams.read(stream)])
