"""One odd event changes nothing in what queries and cubes say about the other events."""

import json
from datetime import UTC, datetime
from decimal import Decimal

import pyarrow as pa
import pytest

import headrace
from headrace_dscl.errors import InvalidError
from headrace_engine.log.batches import EncodedBatch
from headrace_engine.questions import Question
from headrace_engine.rows import tables
from support.world import document

BIG = 2**53 + 1
CUBES = """<streams>
    <cube name="times" from="s"><dimension levels="t"/><measure name="n">count(*)</measure></cube>
    <cube name="sums" from="s"><dimension levels="g"/>
      <measure name="s">sum(v)</measure><measure name="m">max(abs(v) + 1)</measure></cube>
</streams>"""


@pytest.fixture
async def node(tmp_path):
    async with headrace.embed(tmp_path) as node:
        await node.submit(document("", more=CUBES))
        yield node


def append(node, **columns):
    node.engine.log["s"].append(EncodedBatch.of(tables.stamped(pa.table(columns), 0)))


async def rows(node, *args, **more):
    parts = [part async for part in node.warehouse.answer(Question(*args, **more), "json")]
    return json.loads(b"".join(parts), parse_float=Decimal)["rows"]


@pytest.mark.parametrize("odd", [None, "pending"])
async def test_typed_times_beside_text_are_times(node, odd):
    append(node, id=[1, 2], t=[datetime(2026, 3, 1, hour, tzinfo=UTC) for hour in (8, 10)])
    append(node, id=[3, 4, 5], t=["2026-03-01T09:00:00+01:00", "2026-03-01T10:00:00.5Z", odd])
    for test, ids in {
        "t > '2026-03-01 09:00:00'": [2, 4],
        "t = '2026-03-01 08:00:00'": [1, 3],
        "t in ('2026-03-01 08:00:00', '2026-03-02')": [1, 3],
        "id < 5 and t > (select t from s where id = 2)": [4],
        "t between '2026-03-01' and timestamptz '2026-03-01 10:00:00'": [1, 2, 3],
    }.items():
        assert await rows(node, f"select list(id order by id) from s where {test}") == [[ids]]
    assert await rows(node, "select id from s order by t, id") == [[1], [3], [2], [4], [5]]
    assert await rows(node, "select count(distinct t), arg_max(id, t) from s") == [
        [3 + bool(odd), 4]
    ]
    for where in "t < '2026-03-01 09:00:00'", "t = '2026-03-01 08:00:00'":
        assert await rows(node, cube="times", by=("t",), where=where) == [
            ["2026-03-01T08:00:00Z", 2]
        ]


async def test_a_cube_has_one_cell_for_two_spellings(node):
    append(node, t=["2026-03-01T09:00:00+01:00", "2026-03-01T08:00:00Z", "x"])
    assert await rows(node, cube="times", by=("t",)) == [["2026-03-01T08:00:00Z", 2], ["x", 1]]


async def test_arithmetic_on_decimals_is_exact(node):
    p, r = (pa.array([Decimal(text)], tables.DECIMAL) for text in ("19.99", "10.5"))
    append(node, p=p, r=r, n=[1], d=[0.1])
    for sql, expected in {
        "p * r": "209.895",
        "p / 3": "6.663333333333333333",
        "p * 1000 * 1.125": "22488.75",
        "p * n + d": "20.09",
        "round(p * r, 2)": "209.9",
        "round(r / 4, n)": "2.6",
        "avg(p / 3)": "6.663333333333333333",
        "avg(p) over () * r": "209.895",
        "sum(p * r) / sum(n)": "209.895",
    }.items():
        assert await rows(node, f"select {sql} from s") == [[Decimal(expected)]], sql


async def test_a_fraction_or_text_in_another_group_changes_no_sum(node):
    append(node, g=["a", "a"], v=[BIG, 2])
    append(node, g=["b"], v=[0.5])
    sql = "select sum(v), max(v + 1), max(abs(-v)) from s where g < 'c' group by g order by g"
    half = Decimal("0.5")
    assert await rows(node, sql) == [[BIG + 2, BIG + 1, BIG], [half, half + 1, half]]
    assert await rows(node, cube="sums", by=("g",)) == [
        ["a", BIG + 2, BIG + 1],
        ["b", half, half + 1],
    ]
    append(node, g=["c"], v=["n/a"])
    assert await rows(node, cube="sums", where="g = 'a'") == [[BIG + 2, BIG + 1]]
    with pytest.raises(InvalidError, match="n/a"):
        await rows(node, cube="sums")
