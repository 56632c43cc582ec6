"""A cancelled run frees its instances, wherever a crash cuts the cancel short."""

import asyncio
from contextlib import suppress

import pytest

import headrace
from headrace_broker.endpoint_state import EndpointState
from headrace_engine.virtual_time import VirtualTimeLoop
from support.world import CrashError, MortalStore, Scripted, document

ADDRESS = "test://factory"
CREATE = '<createService service="s"/>'


def factory(call):
    return f"{call.endpoint}/1" if call.verb == "create" else None


def verbs(world):
    return [call.verb for call in world.calls]


@pytest.mark.parametrize("commits", range(1, 4))
def test_after_an_operator_has_cancelled(world, commits):
    async def serve(store, scenario):
        async with headrace.embed(world.folder / "data", now=world.now, store=store) as node:
            endpoint = Scripted(world, "s", ADDRESS, factory)
            node.engine.broker.registry.add("s", EndpointState("s-0", endpoint))
            await scenario(node, store)
            await asyncio.sleep(20)

    async def cancel(node, store):
        run = await node.submit(document(CREATE + '<wait for="1d"/>'))
        await asyncio.sleep(20)
        store.commits_left = commits
        await node.command(run["id"], "cancel")

    async def look(node, store):
        assert (await node.run("document"))["state"] == "cancelled"

    for scenario in cancel, look:
        with asyncio.Runner(loop_factory=VirtualTimeLoop) as runner, suppress(CrashError):
            runner.run(serve(MortalStore(world.folder / "data"), scenario))
    assert set(verbs(world)) == {"create", "destroy"}


@pytest.mark.parametrize("commits", range(1, 7))
def test_after_a_handler_has_cancelled(world, commits):
    world.serve("s", factory, ADDRESS)
    text = document(CREATE + "<fail><exceptionHandler><cancel/></exceptionHandler></fail>")
    assert world.run_crashing(text, [commits])["state"] == "cancelled"
    assert verbs(world)[-1] == "destroy"
