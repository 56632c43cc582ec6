"""Queries, views and cubes over fields whose type drifts, or whose names differ only in letter case."""

import json
from decimal import Decimal

import pyarrow as pa
import pytest

import headrace
from headrace_dscl.errors import InvalidError
from headrace_engine.log import compaction
from headrace_engine.log.batches import EncodedBatch
from headrace_engine.questions import Question
from headrace_engine.rows import tables
from support.world import document

BIG = 2**53 + 1
DECLARED = """<streams>
    <view name="tops">select k, max(v) as top from s group by k</view>
    <view name="both">select t, "T", "T" + 1 as "U", t + 1 as u from twins</view>
    <view name="wider">select * from wide</view>
    <cube name="c" from="s"><dimension levels="k v n after.id"/><dimension time="after.ts"/>
      <measure name="lo">min(v)</measure><measure name="hi">max(disk.used)</measure>
      <measure name="count">count(*)</measure></cube>
    <cube name="whole" from="s"><measure name="k">arg_max(k, n)</measure>
      <measure name="kinds">count(distinct v)</measure><measure name="top">max(n)</measure></cube>
    <cube name="cases" from="twins"><dimension levels="t T"/><measure name="m">sum(T)</measure></cube>
    <cube name="money" from="prices"><measure name="sum">sum(price)::text</measure>
      <measure name="mean">(avg(price) * 4)::text</measure></cube>
    <cube name="few" from="wide"><measure name="m">sum(f7)</measure></cube>
</streams>"""
AFTER = {"id": 1, "ts": "2026-03-01T08:30:00Z"}
EVENTS = [
    {"k": "a", "v": 9, "n": 9, "disk": {"used": 9, "labels": {}}, "after": AFTER, "o": {"x": 9}},
    {"k": "a", "v": 100, "n": BIG, "disk": {"used": 100}, "after": AFTER, "o": {"x": 100, "X": 1}},
    {"k": "b", "v": "n/a", "n": 10.5, "disk": {"used": "20"}, "after": {"id": 2}, "o": {"x": 9.0}},
    {"k": "c", "v": 7, "n": 7, "disk": {"labels": "none"}},
    {"k": "c", "v": 7.0, "n": float(2**53), "list": [1, "x"]},
]
ORDERED = [[7], [7], [9], [100], ["n/a"]]
DRIFTING = {
    "select min(v), max(v), max(n), max(disk.used), max(o.x) from s": [[7, 100, BIG, 100, 100]],
    "select v from s order by v": ORDERED,
    "select v as w from s order by 1": ORDERED,
    "select s.v from s order by all": ORDERED,
    "from (select v from s) order by 1 desc limit 2": [["n/a"], [100]],
    "select v from s group by all order by all": ORDERED[1:],
    "select max(columns('^[nv]$')) from s": [[100, BIG]],
    """with recursive r(x) as (select min(v) from s union select max(disk.used) from s, r where x < 8)
    from r order by x""": [[7], [100], [None]],
    "select distinct v from s order by v": ORDERED[1:],
    "select v from s union select v from s order by v": ORDERED[1:],
    "select k from s order by disk.used desc nulls last limit 1": [["a"]],
    "select v, count(*) from s group by v order by v limit 1": [[7, 2]],
    "select o.x, count(*) from s group by o.x order by x": [[9, 2], [100, 1], [None, 2]],
    "select max(o.X), max(o['x']), max(o -> 'x') from s": [[1, 100, 100]],
    "select k, max(v) as v from s group by k order by v": [["c", 7], ["a", 100], ["b", "n/a"]],
    "select k from tops order by top": [["c"], ["a"], ["b"]],
    "select count(*) from s where n > 10": [[3]],
    "select count(*) from s where n > $least": [[2]],
    f"select k from s where n = {BIG}": [["a"]],
    "select k from s where v = 'n/a'": [["b"]],
    "select k from s where v like 'n%' and upper(v) = 'N/A' and v::text = 'n/a'": [["b"]],
    "select count(*) from s where n between 8 and 11 and n not in (1, 2)": [[2]],
    "select count(*) from s where v in (select 7.0)": [[2]],
    "select count(*) from s where disk.used > o.x": [[1]],
    "select count(*) from s a where exists (from s b where b.o.x > a.o.x)": [[2]],
    "select count(*) from s where v = 7 or v <> 9": [[4]],
    "select count(*) from s a join s b on a.v = b.n": [[3]],
    "select max(list_max([disk.used, o.x])) from s where k = 'b'": [[20]],
    "select sum(disk.used), sum(-disk.used * 2), max(round(o.x)) from s": [[129, -258, 100]],
    "select k, max(n) as m from s group by k having m > 11 order by k": [["a", BIG], ["c", 2**53]],
    "select arg_min(k, disk.used), list(v order by v)[-2] from s": [["a", 100]],
    "select max(greatest(disk.used, 10)), quantile_disc(v, 0.5) from s": [[100, 9]],
    "select v from s qualify row_number() over (order by v) = 4": [[100]],
    "select distinct max(disk.used) over () from s": [[100]],
    "select distinct coalesce(disk.labels, 'none') from s where k > 'a'": [["none"]],
    "with w(x) as (select disk.used from s) select max(x) from w": [[100]],
    "select count(*) from s a join s b on a.o.x > b.o.x": [[2]],
    "select disk.labels, list from s where n = 9 or list is not null order by n": [
        [{}, None],
        [None, [1, "x"]],
    ],
}
TWINS = {
    'select t, "T" from twins order by t': [[1, 10], [2, 20]],
    'select sum(t."T"), sum(t.t) from twins t': [[30, 3]],
    'select "T" from twins a join twins b using ("T") where a.t = 2': [[20]],
    'select * exclude ("T", temp) from twins order by 1': [[1, None], [2, 6]],
    'select sum(temp), sum("Temp") from twins': [[5, 6]],
    'select sum("U"), sum(u), sum("T") from "both"': [[32, 5, 30]],
    "select column_name from (describe twins) order by 1": [["T"], ["Temp"], ["t"], ["temp"]],
    "select K from s where N = 9": [["a"]],
}


async def answer(node, *args, **more):
    question = Question(*args, variables={"least": 10.5, "cent": Decimal("0.01")}, **more)
    parts = [part async for part in node.warehouse.answer(question, "json")]
    return json.loads(b"".join(parts))


async def rows(node, *args, **more):
    return (await answer(node, *args, **more))["rows"]


async def append(node, stream, batches):
    for batch in batches:
        node.engine.log.append_records(stream, batch)
        await node.engine.compactor.compact_if_due(stream)


@pytest.mark.parametrize("stored", ["in one batch", "in segments"])
async def test_numbers_stay_numbers_and_twins_stay_apart(tmp_path, monkeypatch, stored):
    def batched(events):
        return [events] if stored == "in one batch" else [[event] for event in events]

    if stored == "in segments":
        monkeypatch.setattr(compaction, "TAIL_ROWS", 1)
    twins = [{"t": 1, "T": 10, "temp": 5}, {"T": 20, "t": 2, "Temp": 6}]
    async with headrace.embed(tmp_path) as node:
        await node.submit(document("", more=DECLARED))
        await append(node, "s", batched(EVENTS))
        await append(node, "twins", batched(twins))
        wrong = {}
        for sql, expected in (DRIFTING | TWINS).items():
            try:
                found = await rows(node, sql)
            except InvalidError as error:
                found = error.message
            if found != expected:
                wrong[sql] = found
        assert not wrong, json.dumps(wrong)

        named = await answer(node, 'select max(v), o.x, "T", t from s, twins group by all')
        assert named["columns"] == ["max(v)", "x", "T", "t"]
        assert (await answer(node, "from twins"))["columns"] == ["t", "T", "temp", "Temp"]
        with pytest.raises(InvalidError, match='may mean "Temp" or "temp"'):
            await rows(node, "select TEMP from twins")

        with pytest.raises(InvalidError, match="n/a"):
            await rows(node, "select count(*) from s where v > 10")

        assert await rows(node, cube="c") == [[7, 100, 5]]
        by_value = await rows(node, cube="c", by=("v",))
        assert [(row[0], row[-1]) for row in by_value] == [(7, 2), (9, 1), (100, 1), ("n/a", 1)]
        assert await rows(node, cube="c", by=("after.id", "hour"), where="after.id = 1") == [
            [1, "2026-03-01T08:00:00Z", 9, 100, 2]
        ]
        assert await rows(node, cube="c", where="disk.used > 10") == [[100, 100, 2]]
        pivoted = await answer(node, cube="c", pivot="v")
        assert pivoted["columns"][::3] == ["7 lo", "9 lo", "100 lo", "n/a lo"]
        assert await rows(node, cube="whole") == [["a", 4, BIG]]
        assert await answer(node, cube="cases", by=("T", "t"), where="T > 10") == {
            "columns": ["T", "t", "m"],
            "rows": [[20, 2, 20]],
        }


async def test_decimals_wide_streams_and_empty_built_in_streams(tmp_path, monkeypatch):
    monkeypatch.setattr(compaction, "TAIL_ROWS", 1)
    prices = [
        pa.array([Decimal("12345678901234567.01")], pa.decimal128(38, 2)),
        pa.array([Decimal("0.000000000000000001")], tables.DECIMAL),
        pa.array([0.1]),
        pa.array([2]),
    ]
    async with headrace.embed(tmp_path) as node:
        await node.submit(document("", more=DECLARED))
        for price in prices:
            node.engine.log["prices"].append(
                EncodedBatch.of(tables.stamped(pa.table({"price": price}), 0))
            )
        assert await rows(node, "select sum(price)::text from prices") == [
            ["12345678901234569.110000000000000001"]
        ]
        assert await rows(node, "select (max(price) + $cent)::text from prices") == [
            ["12345678901234567.020000000000000000"]
        ]
        assert await rows(node, cube="money") == [
            ["12345678901234569.110000000000000001", "12345678901234569.11"]
        ]

        names = [range(start, start + 100) for start in range(0, 600, 100)]
        await append(node, "wide", [[{"id": 1} | {f"f{n}": n for n in own}] for own in names])
        assert await rows(node, "select count(*), sum(id), sum(f599) from wider") == [[6, 6, 599]]
        assert await rows(node, "select count(*) from wide") == [[6]]
        assert await rows(node, "select count(*) from (select distinct * from wide)") == [[6]]
        assert await rows(node, cube="few") == [[7]]

        for sql in (
            "select reason, record.amount from dead_letters where upper(stream) = 'S'",
            "select key.pump, row.temp from alerts where state = 'firing'",
            "select what from alert_history where time > now() - interval 1 day",
            "select service, avg(duration_s) from attempts group by 1",
        ):
            assert await rows(node, sql) == []
