"""Which expressions are computed in the server, and what becomes of text that parses too deeply."""

import json

import pytest

from headrace_engine import sandbox
from support.world import document


def pipeline(stages, variables=""):
    return document(f'<pipeline from="in" to="out">{stages}</pipeline>', variables)


@pytest.fixture
def sandboxed_jobs(monkeypatch):
    jobs = []
    run_briefly = sandbox.Sandbox.run_briefly

    def noting(self, job, scope):
        jobs.append(job)
        return run_briefly(self, job, scope)

    monkeypatch.setattr(sandbox.Sandbox, "run_briefly", noting)
    return jobs


@pytest.mark.parametrize(("count", "is_in_server"), [(9000, True), (9500, False)])
def test_a_search_in_a_list_of_up_to_64_kib_needs_no_sandbox(
    world, sandboxed_jobs, count, is_in_server
):
    items = json.dumps(list(range(100_000, 100_000 + count)), separators=(",", ":"))
    world.feed("in", [{"n": 100_001}, {"n": 1}])
    steps = """<assign variable="found">n in list</assign>
        <pipeline from="in" to="out"><filter where="n in $list"/></pipeline>"""
    run = world.run(document(steps, f"list:json={items} n:int=100002 found"))
    assert run["variables"]["found"] is True
    assert world.rows("out") == [{"n": 100_001}]
    assert len(sandboxed_jobs) == (0 if is_in_server else 2)


def test_a_small_member_of_a_large_variable_needs_no_sandbox(world, sandboxed_jobs, monkeypatch):
    monkeypatch.setattr("headrace_engine.growth_quota.GROWTH_BYTES_MAX", 10_000)
    names = json.dumps({f"k{n}": f"v{n}" for n in range(3000)}, separators=(",", ":"))
    world.feed("in", [{"k": "k7"}] * 10)
    world.run(pipeline('<derive name="v">$names[k] || $names.k1</derive>', f"names:json={names}"))
    assert [row["v"] for row in world.rows("out")] == ["v7v1"] * 10
    assert not sandboxed_jobs


def nested(depth):
    return "[" * depth + "]" * depth


def test_deep_text_can_be_inspected_as_json(world):
    world.feed("in", [{"s": nested(depth)} for depth in (2, 70, 3000, 100_000)])
    world.run(pipeline('<derive name="s">json_type(s::json) || json_type((s::json)[1])</derive>'))
    assert world.rows("out") == [{"s": "ARRAYARRAY"}] * 4


@pytest.mark.parametrize("text", ["s::json", "[s::json]", "{a: s::json}"])
def test_a_result_may_be_nested_100_deep_and_no_more(world, text):
    world.feed("in", [{"s": nested(depth)} for depth in (100, 101, 100_000)] + [{"s": None}])
    world.run(pipeline(f'<derive name="v">{text}</derive>'))
    assert [row["s"] for row in world.rows("out")] == [nested(100), None]
    reasons = [letter["reason"] for letter in world.rows("dead_letters")]
    assert ["nested more than 100 deep" in reason for reason in reasons] == [True, True]


@pytest.mark.parametrize(("count", "lengths"), [(5000, [5002]), (1_500_000_000, [])])
def test_the_constant_argument_of_an_aggregate_has_the_limits_of_any_expression(
    world, count, lengths
):
    world.feed("in", [{"s": "a"}, {"s": "b"}])
    aggregate = f"""<aggregate name="n">len(string_agg(s, repeat('x', {count})))</aggregate>"""
    world.run(pipeline(f'<window size="1d">{aggregate}</window>'))
    assert [row["n"] for row in world.rows("out")] == lengths
    reasons = [letter["reason"] for letter in world.rows("dead_letters")]
    assert ["the limit on memory" in reason for reason in reasons] == [True, True] * (not lengths)
