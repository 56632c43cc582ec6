"""Which endpoint gets a call, and when: many runs on one node, in virtual time."""

import asyncio
from collections import Counter
from contextlib import asynccontextmanager
from dataclasses import dataclass

import pytest
from msgspec.structs import asdict

import headrace
from headrace_broker.calls import Endpoint
from headrace_broker.endpoint_state import EndpointState
from headrace_broker.faults import NeverSentError, failed
from headrace_broker.registry import Registry
from support.world import EPOCH, document


@dataclass
class Seen:
    endpoint: str
    who: object
    at: float


class Scripted(Endpoint):
    def __init__(self, bench, address, takes_s, fails):
        self.bench, self.address, self.takes_s, self.fails = bench, address, takes_s, fails

    async def send(self, request, handle):
        self.bench.calls.append(Seen(self.address, request.parameters.get("who"), clock()))
        await asyncio.sleep(self.takes_s)
        if self.fails:
            raise self.fails
        return self.address


class Bench:
    """A node with scripted endpoints, which starts runs that call them and records each call."""

    def __init__(self, node):
        self.node, self.calls = node, []

    def add(self, name, takes_s=0.0, fails=None, service="s", **more):
        state = EndpointState(name, Scripted(self, name, takes_s, fails), **more)
        self.node.engine.broker.registry.add(service, state)
        return state

    async def start(self, calls=1, at_once=1, attributes="", handler="", who="", priority=0):
        handler = f"<exceptionHandler>{handler}</exceptionHandler>" * bool(handler)
        text = document(
            f"""<loop over="range({calls})" as="n" concurrency="{at_once}" collect="x" into="xs">
            <invoke service="s" operation="o" {attributes}><parameter name="who" value="{who}"/>
            <result variable="x"/>{handler}</invoke></loop>""",
            "xs",
        )
        return (await self.node.submit(text.replace("<dscl>", f'<dscl priority="{priority}">')))[
            "id"
        ]

    async def end(self, run):
        return await self.node.run(run, 3600)

    async def run(self, *arguments, **options):
        return await self.end(await self.start(*arguments, **options))

    @property
    def shares(self):
        return Counter(call.endpoint for call in self.calls)

    def report(self, name):
        reports = self.node.endpoints.listing()["endpoints"]
        return next(asdict(report) for report in reports if report.id == name)


def clock():
    return asyncio.get_running_loop().time()


@asynccontextmanager
async def open_bench(folder):
    async with headrace.embed(folder, now=lambda: EPOCH + clock()) as node:
        yield Bench(node)


@pytest.mark.virtual_time
async def test_equal_endpoints_get_equal_shares(tmp_path):
    async with open_bench(tmp_path) as bench:
        for name in "abc":
            bench.add(name, 0.01)
        await bench.run(30)
        assert bench.shares == {"a": 10, "b": 10, "c": 10}


@pytest.mark.parametrize("at_once", [1, 20])
@pytest.mark.virtual_time
async def test_a_slow_endpoint_gets_few_calls_until_it_is_quick_again(tmp_path, at_once):
    async with open_bench(tmp_path) as bench:
        slow, *_ = bench.add("slow", 0.1), bench.add("b", 0.01), bench.add("c", 0.01)
        await bench.run(1000, at_once)
        assert bench.shares["slow"] < 30
        assert "it is slower" in bench.report("slow")["reason"]
        slow.endpoint.takes_s = 0.01
        await bench.run(2000, at_once)
        bench.calls.clear()
        await bench.run(300, at_once)
        assert bench.shares["slow"] > 70


@pytest.mark.virtual_time
async def test_an_endpoint_that_reports_load_gets_less(tmp_path):
    async with open_bench(tmp_path) as bench:
        bench.add("idle", 0.01).load, bench.add("busy", 0.01).load = 0.1, 0.9
        await bench.run(200)
        assert 0 < bench.shares["busy"] < 20
        assert "more load" in bench.report("busy")["reason"]


@pytest.mark.virtual_time
async def test_labels_narrow_the_endpoints(tmp_path):
    async with open_bench(tmp_path) as bench:
        for n in range(50):
            bench.add(f"e{n}", labels={"version": 7 if n in (3, 40) else 6, "gpu": n == 40})
        await bench.run(10, attributes='labels="version=7"')
        assert bench.shares == {"e3": 5, "e40": 5}
        assert (await bench.run(attributes='labels="gpu=true version=7"'))["variables"]["xs"] == [
            "e40"
        ]
        run = await bench.run(attributes='labels="version=8" timeout="5s"')
        assert (run["error"]["kind"], round(clock())) == ("unavailable", 5)
        assert "none has the labels version=8" in run["error"]["message"]


@pytest.mark.virtual_time
async def test_a_full_endpoint_serves_by_priority_then_run_by_run_and_no_timeout_is_used(tmp_path):
    async with open_bench(tmp_path) as bench:
        bench.add("a", 1.0, capacity=1)
        timeout = 'timeout="2s"'
        runs = [
            await bench.start(6, 6, timeout, who="flood"),
            await bench.start(2, 2, timeout, who="small"),
        ]
        runs.append(await bench.start(1, 1, timeout, who="low", priority=-1))
        runs.append(await bench.start(2, 2, timeout, who="urgent", priority=5))
        await asyncio.sleep(0.5)
        assert (await bench.node.run(runs[1]))["waiting_for"] == {"kind": "service", "name": "s"}
        assert (await bench.node.run(runs[0]))["state"] == "running"
        assert (
            bench.report("a")["state"],
            bench.node.endpoints.listing()["services"][0].queued,
        ) == ("full", 10)
        assert [(await bench.end(run))["state"] for run in runs] == ["finished"] * 4
        order = " ".join(call.who for call in bench.calls)
        assert order == "flood urgent urgent flood small flood small flood flood flood low"
        assert [round(call.at) for call in bench.calls] == list(range(11))


@pytest.mark.parametrize("command", ["stop", "cancel"])
@pytest.mark.virtual_time
async def test_a_run_that_is_ended_leaves_the_queue_and_frees_its_slot(tmp_path, command):
    async with open_bench(tmp_path) as bench:
        bench.add("a", 10.0, capacity=1)
        first = await bench.start(50, 50, who="first")
        await asyncio.sleep(1)
        await bench.node.command(first, command)
        assert (await bench.run(who="second"))["state"] == "finished"
        assert [call.who for call in bench.calls] == ["first", "second"]
        assert bench.report("a")["in_flight"] == 0


@pytest.mark.virtual_time
async def test_a_new_endpoint_takes_from_the_queue_and_ends_a_wait_at_once(tmp_path):
    async with open_bench(tmp_path) as bench:
        run = await bench.start(2, 2)
        await asyncio.sleep(7.3)
        bench.add("a", 20.0, capacity=1)
        await asyncio.sleep(1)
        bench.add("b", 1.0)
        assert sorted((await bench.end(run))["variables"]["xs"]) == ["a", "b"]
        assert [call.at for call in bench.calls] == pytest.approx([7.3, 8.3])


@pytest.mark.virtual_time
async def test_an_endpoint_that_is_unavailable_gets_only_trial_calls_until_one_succeeds(tmp_path):
    async with open_bench(tmp_path) as bench:
        bad, _ = bench.add("bad", 0.01, failed("unavailable", "503")), bench.add("good", 0.1)
        assert (await bench.run(1000, 10, handler="<retry>1</retry>"))["state"] == "finished"
        trials = [call.at for call in bench.calls if call.endpoint == "bad" and call.at > 0.1]
        assert 3 <= len(trials) <= 5
        assert bench.report("bad")["state"] == "ejected"
        bad.endpoint.fails = None
        await asyncio.sleep(30)
        await bench.run(10)
        assert bench.report("bad")["state"] == "ready"


@pytest.mark.parametrize("kind", ["error", "rejected"])
@pytest.mark.virtual_time
async def test_its_own_failures_eject_no_endpoint(tmp_path, kind):
    async with open_bench(tmp_path) as bench:
        bench.add("a", 0, failed(kind, "no"))
        await bench.run(20, handler="<skip/>")
        assert (bench.report("a")["state"], bench.report("a")["failures"]) == ("ready", 20)


@pytest.mark.virtual_time
async def test_an_endpoint_that_fails_at_once_does_not_draw_the_calls(tmp_path):
    async with open_bench(tmp_path) as bench:
        bench.add("broken", 0, failed("error", "500")), bench.add("good", 1.0)
        await bench.run(200, handler="<skip/>")
        assert bench.shares["broken"] < 15


@pytest.mark.virtual_time
async def test_with_every_endpoint_ejected_calls_go_on(tmp_path):
    async with open_bench(tmp_path) as bench:
        states = [bench.add(name, 0, NeverSentError("refused")) for name in "ab"]
        run = await bench.start()
        await asyncio.sleep(20)
        states[1].endpoint.fails = None
        assert (await bench.end(run))["variables"]["xs"] == ["b"]
        assert clock() < 21


@pytest.mark.virtual_time
async def test_retry_after_holds_every_call_to_that_endpoint_and_uses_no_timeout(tmp_path):
    async with open_bench(tmp_path) as bench:
        state = bench.add("a", 0, failed("unavailable", "429", retry_after_s=90))
        first = await bench.start(handler="<retry>1</retry>")
        await asyncio.sleep(1)
        state.endpoint.fails = None
        assert bench.report("a")["state"] == "resting"
        assert [(await bench.run())["state"], (await bench.end(first))["state"]] == ["finished"] * 2
        assert [round(call.at) for call in bench.calls] == [0, 90, 90]


@pytest.mark.virtual_time
async def test_a_long_retry_after_keeps_no_call_from_another_endpoint_or_its_alternative(tmp_path):
    async with open_bench(tmp_path) as bench:
        (
            bench.add("a", 0, failed("unavailable", "429", retry_after_s=900)),
            bench.add("spare", service="t"),
        )
        run = await bench.run(handler="<retry>1</retry><alternative>t</alternative>")
        bench.add("b")
        await bench.run(5)
        assert (run["variables"]["xs"], bench.shares, clock() < 1) == (
            ["spare"],
            {"a": 1, "spare": 1, "b": 5},
            True,
        )


@pytest.mark.virtual_time
async def test_a_storm_of_retries_is_slowed_and_each_is_still_made(tmp_path):
    async with open_bench(tmp_path) as bench:
        bench.add("a", 0, failed("unavailable", "503"))
        await bench.run(100, 100, handler="<retry>5</retry><skip/>")
        assert len(bench.calls) == 600
        assert clock() == pytest.approx(20, abs=1)


@pytest.mark.virtual_time
async def test_the_retries_of_an_outage_go_out_quickly_once_it_is_over(tmp_path):
    async with open_bench(tmp_path) as bench:
        state = bench.add("a", 0.01, failed("unavailable", "503"))
        run = await bench.start(2000, 2000, handler="<retry>9</retry>")
        await asyncio.sleep(5)
        state.endpoint.fails = None
        assert (await bench.end(run))["state"] == "finished"
        assert clock() < 6


@pytest.mark.virtual_time
async def test_replicas_take_the_first_success_and_free_the_rest(tmp_path):
    async with open_bench(tmp_path) as bench:
        bench.add("slow", 9.0), bench.add("broken", 0.1, failed("error", "500"))
        bench.add("gone", 0, NeverSentError("refused")), bench.add("quick", 1.0)
        run = await bench.run(attributes='replicas="3"')
        assert (run["variables"]["xs"], round(clock())) == (["quick"], 1)
        assert max(bench.shares.values()) == 1
        assert [attempt["endpoint"] for attempt in await bench.node.history(run["id"])] == ["quick"]
        assert bench.report("slow")["in_flight"] == 0


@pytest.mark.virtual_time
async def test_replicas_fail_once_all_have_and_do_with_fewer_endpoints(tmp_path):
    async with open_bench(tmp_path) as bench:
        (
            bench.add("a", 1.0, failed("error", "first")),
            bench.add("b", 2.0, failed("error", "second")),
        )
        error = (await bench.run(attributes='replicas="5"'))["error"]
        assert (error["message"], error["endpoint"], round(clock())) == ("first", "a", 2)


def test_every_listener_hears_of_a_drain_which_applies_to_later_endpoints_of_that_id():
    registry = Registry()
    first, second = [], []
    registry.subscribe(lambda service, state, event: first.append(event))
    registry.subscribe(lambda service, state, event: second.append(event))
    registry.set_drained("s", "a", True)
    for name in "ab":
        registry.add("s", EndpointState(name, Scripted(None, name, 0, None)))
    assert [registry.find("s", name).is_live for name in "ab"] == [False, True]
    registry.set_drained("s", "a", False)
    assert registry.find("s", "a").is_live
    assert first == second == ["registered", "registered", "undrained"]
