"""Arrow bodies, Parquet files and data frames keep their types."""

import asyncio
import io
import json
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from uuid import UUID

import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import headrace
from headrace_engine.rows import tables
from support.server import TOKEN
from support.world import document, open_node

ARROW = "application/vnd.apache.arrow.stream"
MOMENT = datetime(2026, 3, 1, 8, tzinfo=UTC)
PRICE = Decimal("12345678901234567.89")
ID = "00000000-0000-0000-0000-000000000005"
# By column: a value, its type on arrival, and the value that is stored if that is another.
COLUMNS = {
    "decimal": (PRICE, pa.decimal128(19, 2)),
    "decimal32": (Decimal("1.10"), pa.decimal32(5, 2)),
    "decimal256": (PRICE, pa.decimal256(60, 2)),
    **{unit: (MOMENT, pa.timestamp(unit, "Europe/Oslo")) for unit in ("s", "ms", "us", "ns")},
    "naive": (MOMENT.replace(tzinfo=None), pa.timestamp("ms"), MOMENT),
    "date": (date(2026, 3, 1), pa.date64()),
    "time": (time(8, 30), pa.time32("s")),
    "duration": (timedelta(seconds=90), pa.duration("ms")),
    "uint64": (2**64 - 1, pa.uint64()),
    "float32": (0.1, pa.float32()),
    "nan": (float("nan"), pa.float64(), None),
    "binary": (b"\xff\0", pa.binary(2)),
    "uuid": (UUID(ID).bytes, pa.uuid(), ID),
    "dictionary": ("007", pa.dictionary(pa.int8(), pa.string())),
    "view": ("007", pa.string_view()),
    "map": ([("a", PRICE)], pa.map_(pa.string(), pa.decimal128(19, 2)), f'{{"a":{PRICE}}}'),
    "json": ('{"a":\n[9, "9"]}', pa.json_(), '{"a":[9,"9"]}'),
    "list": ([0.1, None], pa.large_list(pa.float32())),
    "struct": (
        {"id": 2**63 - 1, "at": MOMENT},
        pa.struct({"id": pa.uint64(), "at": pa.timestamp("ms", "UTC")}),
    ),
    "twins": ({"a": 1, "A": 2}, pa.struct({"a": pa.int8(), "A": pa.int8()}), '{"a":1,"A":2}'),
}
TABLE = pa.table({name: pa.array([each[0], None], each[1]) for name, each in COLUMNS.items()})
STORED = [
    {name: each[2] if len(each) == 3 else each[0] for name, each in COLUMNS.items()},
    dict.fromkeys(COLUMNS),
]


async def stored(node, stream):
    log = node.engine.log[stream]
    table = tables.concat_unmarked(await log.read_all(0, log.head.end_offset))
    return table.select(tables.visible(table)).to_pylist()


@pytest.mark.virtual_time
async def test_an_arrow_body_keeps_its_types_and_takes_a_cloudevents_attributes(tmp_path):
    async with open_node(tmp_path, "2026-03-01T00:00Z") as node:
        receipt = await node.streams.publish("s", tables.pack(TABLE), ARROW, None, {"id": "e"})
        assert receipt == {"accepted": 2, "rejected": 0}
        assert await stored(node, "s") == [row | {"ce_id": "e"} for row in STORED]


def test_parquet_goes_through_a_pipeline_with_its_types(world):
    pq.write_table(TABLE, file := io.BytesIO())
    world.feed("in", file.getvalue(), "in.parquet")
    where = (
        f"uuid = '{ID}' and map.a &gt; 9 and list[1] = 0.1 and uint64 &gt; 0 and time &lt; '09:00'"
    )
    pipeline = f'<pipeline from="in" to="out"><filter where="{where}"/></pipeline>'
    world.run(document(pipeline), outputs=[f"out={world.folder}/out.parquet"])
    assert pq.read_table(world.folder / "out.parquet").to_pylist() == STORED[:1]


@pytest.mark.virtual_time
async def test_only_the_rows_that_are_malformed_or_misfit_are_rejected(tmp_path):
    fields = """<field name="n" type="positiveInteger"/><field name="zip" type="string"/>
        <field name="at" type="dateTime" format="%d.%m.%Y"/>"""
    table = pa.table(
        {
            "n": [1, 2, 3, 0, 5],
            "zip": [7] * 5,
            "at": pa.array([date(2026, 3, 1)] * 5),
            "local": pa.array([MOMENT.replace(hour=9, tzinfo=None)] * 5),
            "text": pa.array([b"a", b"\xff", b"c", b"d", b"e"]).view(pa.string()),
            "json": pa.array(["1", "2", '3}\n{"n":', "4", "null"], pa.json_()),
        }
    )
    streams = f'<streams><stream name="s" timezone="Europe/Oslo">{fields}</stream></streams>'
    async with open_node(tmp_path, "2026-03-01T00:00Z") as node:
        await node.apply("d", document("", more=streams))
        receipt = await node.streams.publish("s", tables.pack(table), ARROW)
        assert receipt == {"accepted": 2, "rejected": 3}
        same = {"zip": "7", "at": datetime(2026, 2, 28, 23, tzinfo=UTC), "local": MOMENT}
        assert await stored(node, "s") == [
            {"n": 1, "text": "a", "json": "1"} | same,
            {"n": 5, "text": "e", "json": None} | same,
        ]
        letters = await stored(node, "dead_letters")
    assert [letter["reason"].split()[1:5:3] for letter in letters] == [
        ["2:", "'text'"],
        ["3:", "'json'"],
        ["4:", "'n':"],
    ]
    assert [json.loads(json.loads(letter["record"]))["n"] for letter in letters] == [2, 3, 0]


def test_the_command_and_the_client_publish_types(shell, server):
    rows = [{"id": 2**53 + 1, "price": PRICE}, {"id": None, "price": Decimal("0.01")}]
    pq.write_table(pa.Table.from_pylist(rows), shell.folder / "in.parquet")
    assert shell("publish", "s", "in.parquet").returncode == 0

    async def publish():
        async with headrace.Client(server.url, TOKEN) as client:
            frames = (
                pa.Table.from_pylist(rows),
                pl.DataFrame(rows),
                pd.DataFrame(rows, dtype=object),
            )
            for events in rows, *frames:
                assert await client.publish("s", events) == {"accepted": 2, "rejected": 0}

    asyncio.run(publish())
    lines = server("GET", "/v1/streams/s/events").body.splitlines()
    assert [json.loads(line, parse_float=Decimal) for line in lines] == rows * 5
