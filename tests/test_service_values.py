"""A value that a service hands back unchanged is the value that was sent."""

import asyncio
import io
import json
import runpy
import sys
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from headrace_engine.rows import jsonrows, null_padding, tables
from support.server import Server
from support.shell import wait_until
from support.world import document, open_node

KIT = """
import headrace, pandas as pd, polars as pl, pyarrow as pa
service = headrace.Service("kit")

@service.operation
def lists(rows): return rows
@service.operation
def arrow(rows: pa.Table): return rows
@service.operation
def pandas(rows: pd.DataFrame): return rows
@service.operation
def polars(rows: pl.DataFrame): return rows
@service.operation
def row(**fields): return fields
@service.operation
def kinds(rows: pd.DataFrame):
    return pd.DataFrame({"kind": [type(value).__name__ for value in rows["mixed"]], "new": [{}, True, 1.5]})
"""
OPERATIONS = ["lists", "arrow", "pandas", "polars", "row"]
MOMENT = datetime(2026, 3, 1, 8, 0, 0, 123456, tzinfo=UTC)
LONG = [Decimal("12345678901234567.89"), Decimal("12345678901234567.88"), None]
TABLE = pa.table(
    {
        "n": [0, 1, 2],
        "id": [2**63 - 1, None, 2**53 + 1],
        "unsigned": pa.array([2**64 - 1, None, 1], pa.uint64()),
        "price": LONG,
        "at": [MOMENT, None, MOMENT],
        "ns": pa.array([10**18 + 1, None, 0], pa.timestamp("ns", "UTC")),
        "day": [date(2026, 3, 1), None, None],
        "clock": [time(8, 30), None, None],
        "took": [timedelta(seconds=1.5), None, None],
        "bytes": [b"\xff", None, b""],
        "flag": [True, None, False],
        "mixed": tables.column_of([{}, "9", 9]),
        "deep": tables.column_of(
            [{"ids": [2**53 + 1, None], "any": {}}, {"ids": [], "any": [1, "a", True]}, None]
        ),
        "typed": [{"at": MOMENT, "prices": LONG}, {"at": None, "prices": []}, None],
    }
)


def pipelines(operations):
    invoke = '<invoke service="kit" operation="{0}" each="{1}"/>'
    return "".join(
        f'<pipeline from="in" to="{name}">{invoke.format(name, "row" if name == "row" else "batch")}</pipeline>'
        for name in operations
    )


def exactly(lines):
    return [json.loads(line, parse_float=Decimal) for line in lines.splitlines()]


@pytest.mark.virtual_time
async def test_an_identity_function_changes_nothing(tmp_path):
    (tmp_path / "kit.py").write_text(KIT)
    services = {"kit": runpy.run_path(tmp_path / "kit.py")["service"]}
    async with open_node(tmp_path, "2026-03-01T00:00Z", services) as node:
        await node.apply("d", document(f"<parallel>{pipelines([*OPERATIONS, 'kinds'])}</parallel>"))
        await node.streams.publish("in", tables.pack(TABLE), "application/vnd.apache.arrow.stream")
        replies = {}
        for name in *OPERATIONS, "kinds":
            log = node.engine.log[name]
            while not log.head.end_offset:
                assert not node.engine.log["dead_letters"].head.end_offset
                await asyncio.sleep(0.1)
            replies[name] = null_padding.unmarked(await log.read(0)).drop_columns(tables.ARRIVED)
    assert jsonrows.padded_records(replies.pop("kinds")) == [
        {"kind": "dict", "new": {}},
        {"kind": "str", "new": True},
        {"kind": "int", "new": 1.5},
    ]
    for name, reply in replies.items():
        assert reply.to_pylist() == TABLE.to_pylist(), name


@pytest.mark.parametrize("way", ["pool", "http"])
def test_a_host_hands_values_back_unchanged(shell, way):
    """A pool's process is a host, and is called over its WebSocket."""
    shell.write("kit.py", KIT)
    if way == "pool":
        command = json.dumps([sys.executable, "-m", "headrace", "host", "kit:service"])
        shell.write("headrace.toml", f"services.kit.pool.command = {command}")
    server = Server(shell).start()
    if way == "http":
        shell.start("host", "kit:service", "--plain")
        wait_until(lambda: b"kit" in server("GET", "/v1/services").body)
    server.submit(document(f"<parallel>{pipelines(OPERATIONS)}</parallel>"))
    media_type = "application/vnd.apache.arrow.stream"
    server.ok("POST", "/v1/streams/in/events", tables.pack(TABLE), Content_Type=media_type)
    for name in OPERATIONS:
        server.events(name, 3)
        lines = server("GET", f"/v1/streams/{name}/events").body
        assert exactly(lines) == exactly(jsonrows.padded_lines(TABLE)), name


def test_a_service_that_drops_rows_and_changes_numbers_leaves_the_others_exact(world):
    prices = [LONG[0], Decimal("0.10"), Decimal("7.00"), Decimal("0.30")]
    pq.write_table(pa.table({"price": prices}), file := io.BytesIO())
    world.feed("in", file.getvalue(), "in.parquet")
    world.serve("kit", lambda call: [{"price": 0.25}, *call.body["rows"][2::-1]])
    world.run(document(pipelines(["out"])))
    assert exactly((world.folder / "out.jsonl").read_text()) == [
        {"price": price} for price in (Decimal("0.25"), *prices[2::-1])
    ]


def test_a_decimal_parameter_goes_over_http_with_all_its_digits(shell, receiver):
    pq.write_table(pa.table({"price": LONG[:1]}), shell.folder / "in.parquet")
    invoke = """<invoke service="kit" operation="pay" each="row">
        <parameter name="twice" expr="price * 2"/></invoke>"""
    shell.write("d.xml", document(f'<pipeline from="in" to="out">{invoke}</pipeline>'))
    shell.run("d.xml", "--input", "in=in.parquet", "--service", f"kit={receiver.url}")
    assert exactly(receiver.posts[0].body) == [{"price": LONG[0], "twice": LONG[0] * 2}]
