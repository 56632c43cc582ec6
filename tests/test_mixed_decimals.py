"""A decimal beside text keeps its digits everywhere, and its tag is never seen outside."""

from decimal import Decimal

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import headrace
from headrace.language import VOCABULARY
from headrace.stages import Machine, Outcome, StatefulStage
from headrace_broker.kit.encoding import decode_reply
from headrace_dscl import messages, times
from headrace_dscl.elements.stages import Stage
from headrace_dscl.errors import InvalidError
from headrace_dscl.expressions import Expression
from headrace_dscl.times.errors import UnreadableTimeError
from headrace_engine.log import compaction
from headrace_engine.log.batches import EncodedBatch
from headrace_engine.rows import importing, jsonrows, null_padding, projection, tables
from headrace_engine.stages import Fragment
from support.queries import exact_answer
from support.world import document

LONG = Decimal("12345678901234567.891")
TWIN = Decimal("12345678901234567.892")
"""It has the same double as `LONG`."""
TINY = Decimal("0.00000001")
DECIMALS = [TINY, Decimal("1.1"), LONG, TWIN]
TEXTS = [f"{number:f}" for number in DECIMALS]
EVENTS = [{"t": t, "o": {"t": t}, "u": 0.1, "ts": 1772352000} for t in DECIMALS]
EVENTS += [{"t": "none", "o": {"t": "none"}, "u": "none", "ts": "1772352000"}]
CUBE = """<streams><cube name="c" from="m"><dimension levels="t"/>
    <measure name="n">sum(nullif(t, 'none') * 3)</measure></cube></streams>"""

kit = headrace.Service("kit")


@kit.operation
def arrow(rows: pa.Table):
    return rows.append_column("seen", rows["t"].cast(pa.string()))[::-1][1:]


@kit.operation
def polars(rows: pl.DataFrame):
    return rows.with_columns(seen=pl.Series(rows["t"].to_list())).reverse()[1:]


class Peek(StatefulStage, kw_only=True, tag="peek"):
    """Does what the two operations do."""

    def machine(self, state):
        return Peeking()


class Peeking(Machine):
    def step(self, batch, moment):
        if not batch.rows.num_rows:
            return Outcome()
        return Outcome(arrow(batch.rows), are_same=True)


def computed(text, **columns):
    fragment = Fragment(columns={"r": Expression(text)})
    rows = projection.apply([fragment], pa.table(columns), {}).rows
    return [row["r"] for row in jsonrows.padded_records(rows.select(["r"]))]


def append(node, events):
    node.engine.log["m"].append(EncodedBatch.of(tables.table_of(events, 0)))


async def stored(node, stream):
    log = node.engine.log[stream]
    parts = await log.read_all(0, log.head.end_offset)
    return [row for part in parts for row in jsonrows.padded_records(part)]


async def test_services_and_plug_ins_see_no_tags_and_hand_back_decimals(tmp_path, monkeypatch):
    stages = {name: f'<invoke service="kit" operation="{name}"/>' for name in ("arrow", "polars")}
    stages["peek"] = "<peek/>"
    pipelines = "".join(f'<pipeline from="m" to="{to}">{s}</pipeline>' for to, s in stages.items())
    async with headrace.embed(tmp_path, services={"kit": kit}) as node:
        stage_classes = VOCABULARY(Stage)
        monkeypatch.setitem(stage_classes, "peek", Peek)
        append(node, EVENTS)
        await node.streams.end("m")
        run = await node.submit(document(f"<parallel>{pipelines}</parallel>"))
        assert (await node.run(run["id"], wait_s=15))["state"] == "finished"
        for name in stages:
            rows = (await stored(node, name))[::-1]
            assert [row["seen"] for row in rows] == TEXTS, name
            assert [(row["t"], row["o"]["t"]) for row in rows] == [(d, d) for d in DECIMALS], name


async def test_queries_are_exact_and_segments_show_no_tags(tmp_path, monkeypatch):
    monkeypatch.setattr(compaction, "TAIL_ROWS", 1)
    total = sum(DECIMALS)
    numbers = "from m where t <> 'none'"
    cases = {
        f"select t * 3, t::decimal(38, 9), t::text, t ->> '$' {numbers} order by t": [
            [number * 3, number, text, text] for number, text in zip(DECIMALS, TEXTS, strict=True)
        ],
        f"select sum(t), sum(o.t * 3) {numbers}": [[total, total * 3]],
        f"select sum(u) from (select t as u {numbers})": [[total]],
        f"select distinct u * 3 {numbers}": [[Decimal(repr(0.1 * 3))]],
        "select distinct ts::timestamptz, try_cast(ts as date) from m": [
            ["2026-03-01T08:00:00Z", "2026-03-01"]
        ],
    }
    async with headrace.embed(tmp_path) as node:
        await node.submit(document("", more=CUBE))
        append(node, EVENTS)
        await node.engine.compactor.compact_if_due("m")
        append(node, [{"t": "none", "o": {"t": []}, "u": [], "ts": 1772352000}, EVENTS[-1]])
        await node.engine.compactor.compact_if_due("m")

        for sql, rows in cases.items():
            assert (await exact_answer(node, sql))["rows"] == rows, sql
        for function in "list_sum([t])", "json_array(t)":
            with pytest.raises(InvalidError, match=r"\(\) cannot take"):
                await exact_answer(node, f"select {function} {numbers}")
        pivot = await exact_answer(node, cube="c", pivot="t")
        assert pivot["columns"] == [f"{text} n" for text in (*TEXTS, "none")]
        assert pivot["rows"] == [[*(number * 3 for number in DECIMALS), None]]
        assert (await stored(node, "m"))[: len(EVENTS)] == EVENTS

    files = [pq.read_table(path) for path in sorted(tmp_path.rglob("*.parquet"))]
    rows = [row for file in files for row in file.select(["t", "o"]).to_pylist()]
    assert rows[: len(TEXTS)] == [{"t": text, "o": {"t": text}} for text in TEXTS]


def test_a_users_own_exponent_is_no_tag():
    assert type(decode_reply("1.5E-00")) is float
    from_arrow = importing.imported("v", tables.as_json(pa.array(["1.5E-00", '"1.5E-00"'])))
    assert computed("v / 7", v=from_arrow) == [1.5 / 7] * 2
    assert computed("v", v=from_arrow) == [1.5, "1.5E-00"]
    assert computed("v::json / 7", v=["1.5E-00"]) == [1.5 / 7]


def test_a_decimal_is_plain_digits_in_text():
    assert computed("[p]::text", p=DECIMALS) == [f"[{text}]" for text in TEXTS]
    assert computed("[p]::text[]", p=DECIMALS) == [[text] for text in TEXTS]
    values = {"p": TINY, "zeros": [Decimal("0E-18")]}
    assert messages.fill("{p} {zeros}", values) == "0.00000001 [0]"


def test_a_decimal_is_read_as_a_time_like_any_number():
    nanoseconds = 1772352000123456999
    assert times.read_time(Decimal(nanoseconds)) == nanoseconds // 1000
    assert computed("p::timestamptz", p=tables.column_of([Decimal(nanoseconds)])) == [
        "2026-03-01T08:00:00.123456Z"
    ]
    with pytest.raises(UnreadableTimeError, match="does not show its unit"):
        times.read_time(Decimal(100))


def test_an_object_from_format_1_state_may_have_a_null_beside_a_decimal():
    """Such a row has no list of its nulls, and the object is JSON that is in no chunks."""
    objects = pa.chunked_array([tables.column_of([{"p": LONG, "n": None}, "none"])])
    rows = null_padding.settled(
        null_padding.assigned(null_padding.from_state(pa.table({"r": objects})), [{"r": None}])
    )
    assert '["r","n"]' in rows[null_padding.MARK][0].as_py()
