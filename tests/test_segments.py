"""Events of varying schemas share few segment files, and come back exactly as they were appended."""

import random
from decimal import Decimal

import duckdb
import polars
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import headrace
from headrace_engine.log import compaction, segment_files
from headrace_engine.log.batches import EncodedBatch
from headrace_engine.rows import tables

VALUES = {
    "n": [1, 2.5, -0.0, 7.0, None, 2**53],
    "N": ["x", None],
    "id": [3, 2**53 + 1],
    "disk": [{"used": 9}, {"quota": 1.5, "used": None}, {"used": 0.5, "labels": {}}, None],
    "parts": [[], [None], [{"a": 1}, None], [{"b": [2], "a": 0.5}], [{"b": []}], None],
    "price": [Decimal("0.10"), None],
    "deep": [{"a": {"b": 1}}, {"a": None}, {"a": {"c": [1, "x"]}}],
}
CLASHES = {"n": ["n/a", 2**60, True], "id": [0.5], "disk": [{"USED": 1}, {}], "price": [1, 0.5]}


@pytest.fixture(autouse=True)
def eager(monkeypatch):
    monkeypatch.setattr(compaction, "TAIL_ROWS", 1)
    monkeypatch.setattr(compaction, "FAN_IN", 3)
    monkeypatch.setattr("headrace_engine.log.cache._APPENDED_BYTES", 0)


def random_batch(chance, clashing):
    def value(name):
        clashes = CLASHES.get(name) if chance.random() < clashing else None
        return chance.choice(clashes or VALUES[name])

    names = chance.sample([*VALUES], chance.randrange(len(VALUES)))
    events = [{name: value(name) for name in names} for _ in range(chance.choice([1, 1, 4]))]
    return tables.table_of(events, chance.randrange(9))


async def store(node, batches):
    for batch in batches:
        node.engine.log["s"].append(EncodedBatch.of(batch))
    await node.engine.compactor.compact_if_due("s")
    assert node.engine.log.segments.end("s") == node.engine.log["s"].head.end_offset


def exactly(batches):
    return [(batch.schema, repr(row)) for batch in batches for row in batch.to_pylist()]


@pytest.mark.parametrize(("seed", "clashing"), [(0, 0), (1, 0.05), (2, 0.3)])
async def test_events_keep_their_columns_order_and_types(tmp_path, monkeypatch, seed, clashing):
    monkeypatch.setattr(segment_files, "GROUP_ROWS", 50)
    chance = random.Random(seed)
    sent = [random_batch(chance, clashing) for _ in range(100)]
    async with headrace.embed(tmp_path) as node:
        for start in range(0, 100, 10):
            await store(node, sent[start : start + 10])
        stream = node.engine.log["s"]
        expected = exactly(sent)
        for start in chance.randrange(len(expected)), 0:
            assert exactly(await stream.read_all(start, len(expected))) == expected[start:]
        assert exactly([await stream.read(7, 1)]) == expected[7:8]
        if not clashing:
            assert len(node.engine.log.segments.of("s")) <= 4


async def test_other_tools_read_a_file_of_mixed_schemas(tmp_path):
    events = [
        {"n": 1, "disk": {"labels": {}, "cost": Decimal("0.10")}},
        {"disk": {"used": 9}, "n": 2.5, "nothing": None},
    ]
    async with headrace.embed(tmp_path) as node:
        await store(node, [tables.table_of([event], 0) for event in events])
    (file,) = tmp_path.glob("segments/s/*")
    by_duckdb = duckdb.sql(f"from '{file}'").to_arrow_table().to_pylist()
    for rows in pq.read_table(file).to_pylist(), polars.read_parquet(file).to_dicts(), by_duckdb:
        assert [(row["n"], row["disk"], row["_headrace_offset"]) for row in rows] == [
            (1, {"labels": "{}", "cost": Decimal("0.1"), "used": None}, 0),
            (2.5, {"labels": None, "cost": None, "used": 9}, 1),
        ]


async def test_a_wide_event_does_not_widen_the_others(tmp_path):
    wide = tables.table_of([{f"f{n}": n for n in range(1000)}], 0)
    narrow = tables.table_of([{"f0": 0}] * 100, 0)
    async with headrace.embed(tmp_path) as node:
        await store(node, [wide, narrow])
        for _ in range(3):
            await store(node, [narrow])
    shapes = [pq.read_metadata(file) for file in tmp_path.glob("segments/s/*")]
    assert sum(shape.num_rows for shape in shapes if shape.num_columns > 3) == 1


async def test_types_that_parquet_lacks_mix_too(tmp_path):
    span = pa.array([(1, 2, 3)], pa.month_day_nano_interval())
    sent = [tables.stamped(pa.table(one), 0) for one in ({"span": span}, {"n": [1]}) * 2]
    async with headrace.embed(tmp_path) as node:
        await store(node, sent)
        assert exactly(await node.engine.log["s"].read_all(0, 4)) == exactly(sent)


async def test_only_the_latest_columns_of_expired_events_are_remembered(tmp_path, monkeypatch):
    monkeypatch.setattr("headrace_engine.log.segments._REMEMBERED_COLUMNS_MAX", 3)
    async with headrace.embed(tmp_path) as node:
        segments = node.engine.log.segments
        for n in range(5):
            await store(node, [tables.table_of([{f"f{n}": n, "always": None if n else 1}], 0)])
            for segment in segments.expired("s", n + 1):
                segments.expire("s", segment)
        (remembered,) = segments.removed_schemas("s")
    assert remembered == pa.schema({"f3": "int64", "f4": "int64", "always": "int64"})
