"""The limit on the size of a variable, and on the variables of runs together."""

import asyncio

import msgspec
import pytest

from headrace_broker.memory.budget import MemoryBudget
from headrace_broker.memory.limit import available_bytes
from headrace_dscl import values
from headrace_dscl.errors import InvalidError
from headrace_engine.workflow import variable_sizes, variables
from support.world import document, open_node

DOUBLING = """<dscl name="d"><variables>
  <variable name="big"><value type="json">{start}</value></variable>
  <variable name="n"><value type="int">0</value></variable>
</variables><composition><loop while="n &lt; 30">
  <assign variable="big">{double}</assign><assign variable="n">n + 1</assign>
</loop></composition></dscl>"""


def test_a_value_may_have_64_mib_of_json_and_no_more():
    text = "x" * (64 * 2**20 - len('""'))
    assert values.conform(text, "string") is text
    with pytest.raises(InvalidError, match="over the limit of 64 MiB"):
        values.conform([text], "json")
    with pytest.raises(InvalidError, match="over the limit of 64 MiB"):
        values.conform(text + "x", "string")


@pytest.mark.parametrize(
    ("start", "double", "turns"), [('"x"', "big || big", 19), ("1", "[big, big]", 18)]
)
@pytest.mark.virtual_time
async def test_a_variable_that_keeps_doubling_fails_its_run(
    tmp_path, monkeypatch, start, double, turns
):
    monkeypatch.setattr(values, "VALUE_BYTES_MAX", 2**20)
    async with open_node(tmp_path, "2026-03-01T00:00Z") as node:
        await node.apply("d", DOUBLING.format(start=start, double=double))
        run = await node.run("d", 60)
    assert run["state"] == "failed"
    assert "cannot set 'big': it is over the limit of 1 MiB" in run["error"]["message"]
    assert run["variables"]["n"] == turns


@pytest.mark.virtual_time
async def test_a_larger_value_that_is_stored_already_still_loads(tmp_path, monkeypatch):
    text = DOUBLING.format(start='"x"', double="big || big").replace("30", "12")
    text = text.replace(
        "</loop>", '</loop><wait signal="go"/><assign variable="n">len(big)</assign>'
    )
    async with open_node(tmp_path, "2026-03-01T00:00Z") as node:
        await node.apply("d", text)
        await node.run("d", 5)
    monkeypatch.setattr(values, "VALUE_BYTES_MAX", 1000)
    async with open_node(tmp_path, "2026-03-01T00:01Z") as node:
        await node.signal("d", "go", None)
        assert (await node.run("d", 5))["variables"]["n"] == 4096


@pytest.mark.parametrize(
    "value",
    ["é\n" * 200_000, [], {"a": [1, None, "x" * 300_000], "b": {}}, list(range(5000))],
    ids=["text", "empty", "object", "numbers"],
)
def test_measuring_in_pieces_gives_the_size_of_the_json(value):
    assert values.json_size(value) == len(msgspec.json.encode(value))


def test_a_value_that_repeats_a_large_one_is_refused_before_it_is_encoded():
    with pytest.raises(InvalidError, match="over the limit of 64 MiB"):
        values.storable_size([["x" * 2**25] * 10_000], may_repeat=True)


@pytest.fixture
def small_shares(monkeypatch):
    """Give one run, and all runs together, 35,000 bytes of variables."""
    share = 35_000 / available_bytes()
    monkeypatch.setattr(variable_sizes, "RUN_SHARE", share)
    monkeypatch.setattr(variable_sizes, "ALL_RUNS_SHARE", share)
    monkeypatch.setattr(variable_sizes, "OVERDRAFT_BYTES_PER_S", 10_000)
    for module in variable_sizes, variables:
        monkeypatch.setattr(module, "LARGE_BYTES", 10_000)


def with_text(steps):
    return document(steps, f"text:string={'x' * 10_000} a b c d")


def copies(names):
    return "".join(f'<assign variable="{name}">text</assign>' for name in names)


@pytest.mark.parametrize(
    ("steps", "state"),
    [
        (copies("abcabc"), "finished"),
        (copies("abcd"), "failed"),
        (copies("abc") + '<assign variable="a">1</assign>' + copies("d"), "finished"),
        (f'<loop over="range(4)" as="i" collect="e" into="a">{copies("e")}</loop>', "failed"),
        (f'<loop over="range(9)" as="i">{copies("i")}</loop>', "finished"),
    ],
    ids=["three", "four", "replaced", "collected", "iterations that have ended"],
)
def test_the_variables_of_a_run_have_a_limit_together(world, small_shares, steps, state):
    run = world.run(with_text(steps))
    assert run["state"] == state
    assert state == "finished" or "the limit that --memory sets" in run["error"]["message"]


@pytest.mark.virtual_time
async def test_runs_with_large_variables_take_turns_and_still_count_after_parking(
    tmp_path, small_shares
):
    text = with_text(copies("ab") + '<wait for="3s"/>' + copies("cd"))
    async with open_node(tmp_path, "2026-03-01T00:00Z") as node:
        ids = [(await node.submit(text))["id"] for _ in range(5)]
        await asyncio.sleep(0.01)
        early = [await node.run(each) for each in ids]
        await asyncio.sleep(60)
        late = [await node.run(each) for each in ids]
    assert "memory" in [run["waiting_for"]["kind"] for run in early if run["waiting_for"]]
    assert all("cannot set 'd'" in run["error"]["message"] for run in late)


@pytest.mark.virtual_time
async def test_runs_that_never_leave_memory_hold_up_no_other_for_ever(tmp_path, small_shares):
    async with open_node(tmp_path, "2026-03-01T00:00Z") as node:
        await node.submit(with_text(copies("abc") + '<pipeline from="in" to="out"/>'))
        await asyncio.sleep(1)
        run = await node.submit(with_text(copies("ab") + '<wait for="1m"/>'))
        await asyncio.sleep(120)
        assert (await node.run(run["id"]))["state"] == "finished"


@pytest.mark.virtual_time
async def test_a_small_run_is_woken_while_memory_is_short(tmp_path, monkeypatch):
    async with open_node(tmp_path, "2026-03-01T00:00Z") as node:
        run = await node.submit(document('<wait for="1m"/>'))
        await asyncio.sleep(10)
        monkeypatch.setattr(MemoryBudget, "is_short", lambda _: True)
        await asyncio.sleep(60)
        assert (await node.run(run["id"]))["state"] == "finished"
