"""A decimal stays a decimal and no other number becomes one, however the input is cut into batches."""

import io
import json
import random
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import headrace
from headrace_broker.kit.encoding import decode_reply
from headrace_dscl.expressions import Expression
from headrace_engine.log.batches import EncodedBatch
from headrace_engine.rows import jsonrows, projection, tables
from headrace_engine.stages import Fragment
from headrace_engine.streaming.batch_size import BatchSizer
from support.aggregating import aggregate_table
from support.queries import exact_answer
from support.world import document

LONG = Decimal("12345678901234567.89")
TWIN = Decimal("12345678901234567.88")
"""It has the same double as `LONG`."""
TIME = "2026-03-01T00:00:00Z"
BRANCHES = """<condition>
    <when test="kind = 'decimal'"><derive name="v">text::decimal</derive></when>
    <when test="kind = 'double'"><derive name="v">text::double</derive></when>
    <otherwise><derive name="v">text::bigint</derive></otherwise></condition>"""
WINDOW = """<window time="ts" size="1h" by="k">
    <aggregate name="v">sum(v)</aggregate><aggregate name="hi">max(v) / 3</aggregate>{}</window>"""
JOIN = '<join with="side" on="n" time="ts" within="1h" as="o"/>'
STAGES = {
    "branches": BRANCHES,
    "joined": f'{JOIN}<derive name="v">o.v</derive>',
    "looked_up": '<lookup from="side" on="n" as="o"/><derive name="v">o.v</derive>',
    "chosen": f"""{BRANCHES}<derive name="v">coalesce(v, 'none')</derive>""",
    "unnested": f"""{BRANCHES}<derive name="all">[v]</derive><unnest column="all" as="v"/>""",
    "echoed": f'{BRANCHES}<invoke service="kit" operation="echo"/>',
    "summed": BRANCHES + WINDOW.format(""),
    "kept": BRANCHES + WINDOW.format('<aggregate name="middle">median(v) / 3</aggregate>'),
}
KINDS = {"decimal": Decimal, "double": float, "integer": int}

kit = headrace.Service("kit")


@kit.operation
def echo(rows):
    return rows


@kit.operation
def shuffle(rows):
    return [{"v": row["v"], "copy": row["v"], "more": row["v"] * 1.2} for row in rows[:0:-1]]


def exactly(lines):
    return [json.loads(line, parse_float=Decimal) for line in lines.splitlines()]


async def read(node, stream):
    return exactly(b"".join([part async for part in node.streams.read(stream)]))


async def run(node, pipelines, more="", **streams):
    for name, parts in streams.items():
        for part in parts:
            node.engine.log[name].append(EncodedBatch.of(tables.stamped(part, 0)))
        await node.streams.end(name)
    submitted = await node.submit(document(f"<parallel>{pipelines}</parallel>", more=more))
    assert (await node.run(submitted["id"], wait_s=15))["state"] == "finished"
    assert not node.engine.log["dead_letters"].head.end_offset


def random_events(seed):
    chance = random.Random(seed)
    events = []
    for n in range(12):
        key = chance.choice([*KINDS, "any"])
        kind = chance.choice([*KINDS]) if key == "any" else key
        choices = {"decimal": ["0.1", "7", LONG, TWIN], "double": [0.1, 0.7], "integer": [1, 7]}
        text = str(chance.choice(choices[kind]))
        events.append({"n": n, "ts": TIME, "k": key, "kind": kind, "text": text})
    return events


async def test_results_are_the_same_in_any_batches(tmp_path, monkeypatch):
    events = random_events(19)
    values = [KINDS[event["kind"]](event["text"]) for event in events]
    side = [pa.table({"n": [n], "ts": [TIME], "v": [value]}) for n, value in enumerate(values)]
    pipelines = "".join(
        f'<pipeline from="in" to="{name}">{stages}<derive name="third">v / 3</derive></pipeline>'
        for name, stages in STAGES.items()
    )
    results = []
    for size in 1, 5, 100:
        monkeypatch.setattr(BatchSizer, "rows_max", property(lambda _, size=size: size))
        async with headrace.embed(tmp_path / str(size), services={"kit": kit}) as node:
            await run(node, pipelines, side=side, **{"in": [pa.Table.from_pylist(events)]})
            found = {name: await read(node, name) for name in STAGES}
            if size == 5:
                total = await exact_answer(node, "select sum(v) from branches")
                assert total["rows"] == [[sum(Decimal(event["text"]) for event in events)]]
        results.append({name: sorted(rows, key=str) for name, rows in found.items()})
    assert results[1] == results[0]
    assert results[2] == results[0]

    thirds = [round(v / 3, 10) if type(v) is Decimal else Decimal(repr(v / 3)) for v in values]
    for name in STAGES.keys() - {"summed", "kept"}:
        rows = sorted(results[0][name], key=lambda row: row["n"])
        assert [row["v"] for row in rows] == [Decimal(event["text"]) for event in events], name
        for row, third in zip(rows, thirds, strict=True):
            is_decimal = row["kind"] == "decimal"
            assert (round(row["third"], 10) if is_decimal else row["third"]) == third, name


def test_decimals_and_nulls_in_state_outlast_crashes(world, set_batch_bytes):
    set_batch_bytes(10)
    texts = ["0.1", None, str(LONG), str(TWIN)]
    world.feed("in", [{"n": n, "ts": TIME, "text": text} for n, text in enumerate(texts)])
    world.feed("side", [{"n": n, "ts": TIME} for n in range(len(texts))])
    objects = (
        """<derive name="o">{v: coalesce(text::decimal, 'none'), null_member: null}</derive>"""
    )
    stages = f"""{objects}<join with="side" on="n" time="ts" within="1h" as="r"/>
        <previous of="o" as="before"/>
        <window time="ts" size="1h"><aggregate name="all">list(before order by n)</aggregate></window>
        <derive name="triples">[all[2].v * 3, all[4].v * 3]</derive>
        <derive name="text">all::text</derive>"""
    world.run_crashing(document(f'<pipeline from="in" to="out">{stages}</pipeline>'), [3] * 5)
    (row,) = exactly((world.folder / "out.jsonl").read_bytes())
    values = Decimal("0.1"), "none", LONG
    assert row["all"] == [None, *({"v": value, "null_member": None} for value in values)]
    assert row["triples"] == [Decimal("0.3"), LONG * 3]
    assert str(LONG) in row["text"]


def test_a_sum_beyond_64_bits_makes_no_decimal_of_another():
    sums = aggregate_table(
        [pa.table({"k": [*"aab"], "v": [2**63 - 1, 2**63 - 1, 1]})], total="sum(v)"
    )
    thirds = Fragment(columns={"third": Expression("total / 3")})
    rows = jsonrows.padded_records(projection.apply([thirds], sums, {}).rows)
    assert [row["total"] for row in rows] == [2**64 - 2, 1]
    assert rows[1]["third"] == 1 / 3


@pytest.mark.parametrize("last", [Decimal(7), 7.0])
def test_a_window_writes_decimals_as_text_with_their_own_digits(last):
    batches = [pa.table({"k": ["a"], "v": [value]}) for value in (LONG, Decimal("0.10"), last)]
    assert aggregate_table(batches, all="string_agg(v)")["all"].to_pylist() == [f"{LONG},0.1,7"]


@pytest.mark.parametrize("text", ["coalesce(v, 'none') * 3", "[v, 'none'][1] * 3"])
def test_a_decimal_beside_text_stays_exact(text):
    rows = pa.table({"v": [Decimal("0.1"), LONG]})
    result = projection.apply([Fragment(columns={"r": Expression(text)})], rows, {}).rows
    assert result["r"].to_pylist() == [Decimal("0.3"), LONG * 3]


async def test_a_declared_path_stays_exact_after_a_rename_and_a_join(tmp_path):
    streams = (
        '<streams><stream name="s"><field name="after.amt" type="decimal"/></stream></streams>'
    )
    pipelines = """
        <pipeline from="s" to="renamed"><derive name="now">after</derive><select columns="now"/>
          <derive name="v">now.amt * 3</derive></pipeline>
        <pipeline from="s" to="joined"><join with="s" on="n" time="ts" within="1h" as="o"/>
          <derive name="v">o.after.amt * 3</derive></pipeline>"""
    afters = ['{"amt":0.1}', '"gone"', f'{{"amt":{LONG}}}', "[1]"]
    lines = [f'{{"n":{n},"ts":"{TIME}","after":{after}}}\n' for n, after in enumerate(afters)]
    async with headrace.embed(tmp_path) as node:
        await node.submit(document("", more=streams))
        await node.streams.publish("s", "".join(lines).encode())
        await run(node, pipelines, streams, s=[])
        for name, path in ("renamed", '"now".amt'), ("joined", "o.after.amt"):
            lines = b"".join([part async for part in node.streams.read(name)])
            assert b"E-00" not in lines
            assert {row["v"] for row in exactly(lines)} == {Decimal("0.3"), LONG * 3, None}
            total = await exact_answer(node, f"select sum({path}) from {name}")
            assert total["rows"] == [[LONG + Decimal("0.1")]]


async def test_a_python_function_gets_floats_and_hands_back_every_digit(tmp_path):
    prices = [Decimal(1), LONG, TWIN, Decimal("0.1")]
    pipeline = '<pipeline from="s" to="out"><invoke service="kit" operation="shuffle"/></pipeline>'
    async with headrace.embed(tmp_path, services={"kit": kit}) as node:
        await run(node, pipeline, s=[pa.table({"v": prices})])
        rows = await read(node, "out")
    assert [(row["v"], row["copy"]) for row in rows] == [(v, v) for v in prices[:0:-1]]
    assert [float(row["more"]) for row in rows] == [float(v) * 1.2 for v in prices[:0:-1]]


@pytest.mark.parametrize(
    ("text", "number"), [(str(LONG), LONG), ("0.10000000000000001", 0.1), ("1.10", 1.1)]
)
def test_a_number_in_a_reply_is_a_decimal_only_if_it_is_no_printed_double(text, number):
    found = decode_reply(text)
    assert (found, type(found)) == (number, type(number))


def test_a_parquet_file_has_one_column_of_decimals_for_both_kinds(world):
    events = random_events(19)
    world.feed("in", events)
    path = world.folder / "both.parquet"
    text = document(f'<pipeline from="in" to="out">{BRANCHES}</pipeline>')
    world.run(text, outputs=[f"out={path}"])
    written = pq.read_table(io.BytesIO(path.read_bytes()))["v"].to_pylist()
    assert written == [Decimal(event["text"]) for event in events]
