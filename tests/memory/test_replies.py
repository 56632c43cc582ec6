"""Large replies wait for the pool, and that wait is not the service's."""

import asyncio
import sys
from contextlib import closing
from types import SimpleNamespace

import msgspec
import pytest
from aiohttp import web

import headrace
from headrace_broker.broker import Broker, Route
from headrace_broker.calls import Request
from headrace_broker.config import ServiceConfig
from headrace_broker.deadlines import Deadlines
from headrace_broker.faults import FailedError
from headrace_broker.host_server import Server
from headrace_broker.memory.budget import MemoryBudget
from headrace_broker.memory.reservations import Reservation
from headrace_broker.memory.transfers import FREE_BYTES
from headrace_broker.provision import Provision
from headrace_broker.secrets import Secrets
from headrace_broker.transports.http import Site
from headrace_broker.transports.link import WebSocketEndpoint
from support.scripted import ScriptedServer, reply

CALLER = SimpleNamespace(priority_and_id=(0, "run"))
SIZES = FREE_BYTES, FREE_BYTES + 1


@pytest.mark.parametrize("transport", ["http", "command"])
async def test_only_a_large_reply_waits_for_a_full_pool_and_with_no_timeout(
    tmp_path, monkeypatch, transport
):
    monkeypatch.setenv("no_proxy", "*")
    broker = Broker(memory=MemoryBudget(2**40))
    pool = broker.memory.transfers

    def call(size):
        request = Request("invoke", f"o{size}", {}, "key", "0" * 32)
        return broker.call(Route("s"), request, 600, CALLER)

    replies = [reply(200, b"x" * size, "text/plain") for size in SIZES]
    with closing(ScriptedServer(*replies)) as server:
        commands = {
            f"o{size}": {"command": [sys.executable, "-Sc", f"print(end='x' * {size})"]}
            for size in SIZES
        }
        config = {"url": server.url} if transport == "http" else {"operations": commands}
        declared = msgspec.convert(config, ServiceConfig)
        Provision(broker.registry, "s", declared, tmp_path, ()).start(float, probing=False)
        with Reservation(pool, pool.size_bytes) as others:
            await others.take(pool.size_bytes)
            assert await call(SIZES[0]) == "x" * SIZES[0]
            large = asyncio.create_task(call(SIZES[1]))
            while broker.deadlines.due.get(large) != float("inf"):
                assert not large.done()
                await asyncio.sleep(0.01)
        assert await large == "x" * SIZES[1]
        assert pool.held_bytes == 0
        await broker.registry.close()


@pytest.mark.virtual_time
async def test_a_paused_deadline_is_put_off_by_the_pause():
    deadlines = Deadlines()
    began = deadlines.loop.time()

    async def call():
        deadlines.start(began + 10)
        await asyncio.sleep(4)
        with deadlines.paused():
            await asyncio.sleep(100)
        await asyncio.sleep(100)

    await asyncio.wait([asyncio.create_task(call())])
    assert deadlines.loop.time() - began == pytest.approx(110)


async def test_a_hosts_reply_may_have_an_eighth_of_the_budget():
    service = headrace.Service("s")

    @service.operation
    async def text(size):
        return "x" * (size - len('""'))

    runner = web.AppRunner(Server(service, "http://host", "token", Secrets()).application())
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    registry = Broker(memory=MemoryBudget(8 * 2**20)).registry
    url = f"http://127.0.0.1:{runner.addresses[0][1]}"
    site = Site(registry.http, url, {"Authorization": "Bearer token"}, is_direct=True)
    endpoint = WebSocketEndpoint(site)

    def send(size):
        return endpoint.send(Request("invoke", "text", {"size": size}, "key", "0" * 32), "")

    assert len(await send(2**20)) == 2**20 - 2
    with pytest.raises(FailedError, match="over 1 MiB") as refused:
        await send(2**20 + 1)
    assert "--memory" in refused.value.fault.hint
    await endpoint.close()
    await registry.close()
    await runner.cleanup()
