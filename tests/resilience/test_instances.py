"""No instance outlives its run in silence."""

import asyncio
from contextlib import suppress

import pytest

from headrace_broker.endpoint_state import EndpointState
from support.catalog import doc
from support.operations.outside import Service
from support.world import CrashError, live

HOLDING = doc('<createService service="s"/><wait for="1d"/>', name="d")
START = "2026-03-01T00:00Z"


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
    assert service.instances
    live(tmp_path, "2026-03-01T02:01Z", rest, retain_runs_s=3600)
    assert service.instances == set()


@pytest.mark.parametrize("crashes", [False, True])
def test_an_instance_that_is_being_made_at_a_cancel_is_destroyed(tmp_path, crashes):
    """Each endpoint knows only its own keys, so the repeat must go where the create went."""
    services = [Service(lambda verb: 3) for _ in range(3)]

    def register(node):
        for number, service in enumerate(services):
            service.address = f"test://service-{number}"
            node.engine.broker.registry.add("s", EndpointState(f"s-{number}", service))

    async def cancel(node):
        register(node)
        await node.submit(HOLDING)
        await asyncio.sleep(1)
        assert any(service.instances for service in services)
        await node.command("d", "cancel")
        if crashes:
            raise CrashError
        await asyncio.sleep(60)

    async def rest(node):
        services.append(services.pop(0))
        for service in services:
            node.engine.broker.registry.add("s", EndpointState(service.address, service))
        await asyncio.sleep(60)
        assert list(node.engine.incidents) == []

    with suppress(CrashError):
        live(tmp_path, START, cancel)
    live(tmp_path, "2026-03-01T00:02Z", rest)
    assert not any(service.instances for service in services)


def test_a_create_that_is_never_answered_is_reported_with_its_key(tmp_path):
    service = Service(lambda verb: 3600)

    async def scenario(node):
        service.register(node)
        await node.submit(HOLDING)
        await asyncio.sleep(1)
        await node.command("d", "cancel")
        await asyncio.sleep(60)
        (incident,) = node.engine.incidents
        assert incident.name == "headrace.outcome-unknown"
        assert service.instances == {f"{service.address}/{incident.key['call']}"}

    live(tmp_path, START, scenario)


def test_a_create_that_was_never_sent_is_not_made_by_the_cancel(tmp_path):
    verbs = []

    async def scenario(node):
        await node.submit(HOLDING)
        await asyncio.sleep(1)
        await node.command("d", "cancel")
        Service(lambda verb: verbs.append(verb) or 0).register(node)
        await asyncio.sleep(60)
        assert (verbs, list(node.engine.incidents)) == ([], [])

    live(tmp_path, START, scenario)


def test_the_instance_of_a_create_that_timed_out_is_destroyed_when_the_run_finishes(tmp_path):
    delays_s = iter([10, 0, 0])
    service = Service(lambda verb: next(delays_s))
    skip = "<exceptionHandler><skip/></exceptionHandler>"

    async def scenario(node):
        service.register(node)
        text = doc(f'<createService service="s" timeout="1s">{skip}</createService>')
        assert (await node.submit(text, wait_s=60))["state"] == "finished"
        assert service.instances == set()

    live(tmp_path, START, scenario)


@pytest.mark.parametrize("turns", range(1, 4))
def test_a_cancel_whose_caller_goes_away_still_destroys_the_instances(tmp_path, turns):
    service = Service(lambda verb: 0)

    async def scenario(node):
        service.register(node)
        run = await node.submit(doc('<createService service="s"/><wait for="4s"/>'))
        await asyncio.sleep(1)
        command = asyncio.create_task(node.command(run["id"], "cancel"))
        for _ in range(turns):
            await asyncio.sleep(0)
        command.cancel()
        await asyncio.sleep(60)
        assert ((await node.run(run["id"]))["state"], service.instances) == ("cancelled", set())

    live(tmp_path, START, scenario)
