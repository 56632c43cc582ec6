"""Queries and expressions agree on which values are equal, however the events were published."""

from decimal import Decimal

import pyarrow as pa
import pytest

import headrace
from headrace_dscl.expressions import Expression
from headrace_engine.log.batches import EncodedBatch
from headrace_engine.rows import projection, tables
from headrace_engine.stages import Fragment
from support.queries import exact_answer
from support.world import document

CUBE = """<streams><cube name="c" from="s"><dimension levels="v"/>
    <measure name="n">count(*)</measure></cube></streams>"""
SCALARS = [
    ("007", 7, False),
    ("7", 7, True),
    ("7.50", 7.5, False),
    ("7.5", 7.5, True),
    ("n/a", 7, False),
    (True, 1, False),
    (True, "true", True),
    (True, "1", False),
    (None, 7, None),
]
PAIRS = [
    *SCALARS,
    ("007", "007", True),
    ([1, None], [1.0, None], True),
    ({"a": 1}, {"a": 1, "b": None}, True),
    ([1], ["1"], False),
]
TESTS = "x = y", "not x <> y", "y in (x)"


@pytest.fixture
async def node(tmp_path):
    async with headrace.embed(tmp_path) as node:
        yield node


async def rows(node, *args, **more):
    return (await exact_answer(node, *args, **more))["rows"]


def publish(node, name, events, is_one_body=True):
    for body in [events] if is_one_body else [[event] for event in events]:
        node.engine.log.append_records(name, body)


@pytest.mark.parametrize("is_one_body", [True, False])
async def test_equal_lists_and_objects_are_one_group(node, is_one_body):
    await node.submit(document("", more=CUBE))
    values = [{"a": 1, "b": 2}, {"b": 2.0, "a": 1, "c": None}, [1, "1.0"], [1.0, "1.0"], "s", "s"]
    publish(node, "s", [{"v": value} for value in values], is_one_body)
    expected = [[value, 2] for value in ("s", [1, "1.0"], {"a": 1, "b": 2})]
    assert sorted(await rows(node, "select v, count(*) from s group by v"), key=str) == sorted(
        expected, key=str
    )
    assert [n for _, n in await rows(node, cube="c", by=("v",))] == [2, 2, 2]
    for join in "on a.v = b.v", "using (v)":
        sql = f"select count(*), count(distinct a.v) from s a join s b {join}"
        assert await rows(node, sql) == [[12, 3]]


async def test_a_decimal_within_a_mixed_value_keeps_its_digits(node):
    digits = "12345678901234567890.123456789"
    table = pa.table({"v": [{"b": Decimal(digits + "0"), "a": digits}]})
    node.engine.log["s"].append(EncodedBatch.of(tables.stamped(table, 0)))
    publish(node, "s", [{"v": "s"}])
    assert await rows(node, "from s order by v") == [["s"], [{"a": digits, "b": Decimal(digits)}]]


def test_two_fields_are_equal_in_an_expression_if_they_are_one_key():
    fragment = Fragment(columns={f"r{n}": Expression(test) for n, test in enumerate(TESTS)})
    for batch in PAIRS, *([pair] for pair in PAIRS):
        x, y, expected = map(list, zip(*batch, strict=True))
        table = pa.table({"x": tables.column_of(x), "y": tables.column_of(y)})
        found = projection.apply([fragment], table, {}).rows
        assert [found[name].to_pylist() for name in fragment.columns] == [expected] * 3, batch


async def test_two_fields_are_equal_in_a_query_if_they_are_one_key(node):
    streams = [(PAIRS, True), (PAIRS, False), *(([pair], True) for pair in SCALARS)]
    for number, (pairs, is_one_body) in enumerate(streams):
        events = [{"i": i, "x": x, "y": y} for i, (x, y, _) in enumerate(pairs)]
        publish(node, f"s{number}", events, is_one_body)
        found = await rows(node, f"select {', '.join(TESTS)} from s{number} order by i")
        assert found == [[expected] * 3 for *_, expected in pairs], pairs


@pytest.mark.parametrize("values", [[7, 7.5, "007", "7"], [7, 8]])
async def test_a_code_equals_only_text_in_a_query(node, values):
    publish(node, "s", [{"i": i, "k": k, "o": {"k": k}} for i, k in enumerate(values)])
    kept = {
        "k = '007'": ["007"],
        "$id = o.k": ["007"],
        "k <> '007'": [7, 7.5, "7", 8],
        "k in ('007', '7.50', '8')": [7.5, "007", 8],
        "case k when '007' then true end": ["007"],
        "k = '7'": [7, "7"],
        "k = 7": [7, "007", "7"],
        "k = $n": [7, "007", "7"],
        "k + 0 = '007'": [7, "007", "7"],
    }
    for test, matches in kept.items():
        sql = f"select k from s where {test} order by i"
        found = await rows(node, sql, variables={"id": "007", "n": 7})
        assert found == [[k] for k in values if k in matches], test


async def test_a_mixed_result_beyond_the_doubles_is_null(node):
    publish(node, "s", [{"v": v} for v in (1e308, 1e308, "7")])
    sql = "select sum(v), sum(-v), sum(v) > 0, [{'a': sum(v)}] from s"
    assert await rows(node, sql) == [[None, None, True, [{"a": None}]]]
