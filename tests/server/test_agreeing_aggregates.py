"""Windows, queries and cubes read and unite values alike."""

import json
from datetime import UTC, datetime, time
from decimal import Decimal

import pyarrow as pa

import headrace
from headrace_engine.log.batches import EncodedBatch
from headrace_engine.questions import Question
from headrace_engine.rows import jsonrows, tables
from headrace_engine.rows.uniting import unite
from support.aggregating import in_every_way
from support.world import document

CALLS = {"sum": "sum(v)", "avg": "avg(v)", "median": "median(v)", "lo": "min(v)", "hi": "max(v)"}


async def rows(node, *args, **more):
    parts = [part async for part in node.warehouse.answer(Question(*args, **more), "json")]
    return json.loads(b"".join(parts), parse_float=Decimal)["rows"]


async def test_aggregates_take_the_same_values_for_numbers(tmp_path):
    values = [2, "007", True, False]
    expected = [10, 2.5, 1.5, False, "007"]
    assert [*in_every_way(values, **CALLS)[0].values()] == expected
    measures = "".join(f'<measure name="{name}">{call}</measure>' for name, call in CALLS.items())
    cube = f'<streams><cube name="c" from="s">{measures}</cube></streams>'
    async with headrace.embed(tmp_path) as node:
        await node.submit(document("", more=cube))
        node.engine.log.append_records("s", [{"v": value} for value in values])
        assert await rows(node, f"select {', '.join(CALLS.values())} from s") == [expected]
        assert await rows(node, cube="c") == [expected]


async def test_a_query_unites_types_as_a_file_does(tmp_path):
    nanoseconds = pa.array([1_772_352_000_000_000_001], pa.timestamp("ns", "UTC"))
    cases = {
        "long": [pa.array([Decimal(10**24 + 1)]), pa.array([2])],
        "fine": [pa.array([Decimal("1e-20")]), pa.array([2])],
        "unsigned": [pa.array([2**64 - 1], pa.uint64()), pa.array([-2])],
        "far": [pa.array([datetime(9999, 1, 1, tzinfo=UTC)]), nanoseconds],
        "clock": [pa.array([time(8)], pa.time64("us")), pa.array([time(9)], pa.time64("ns"))],
    }
    async with headrace.embed(tmp_path) as node:
        for name, parts in cases.items():
            batches = [tables.stamped(pa.table({"v": part}), 0) for part in parts]
            for batch in batches:
                node.engine.log[name].append(EncodedBatch.of(batch))
            united = pa.table({"v": unite(parts, keeps_kinds=False)})
            lines = jsonrows.padded_lines(united).splitlines()
            is_json = united["v"].type == tables.JSON
            expected = [[json.loads(line, parse_float=Decimal)["v"], is_json] for line in lines]
            assert await rows(node, f"select v, typeof(v) = 'JSON' from {name}") == expected, name
            assert is_json == (name == "far")
