"""A `<field>` whose name is a path converts the nested value where it is."""

import io
import json
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from headrace_dscl.expressions import Expression
from headrace_engine.rows import jsonrows, null_padding, projection, tables
from headrace_engine.stages import Fragment
from headrace_services.formats.arrow import Arrow
from headrace_services.formats.byte_source import MemorySource
from headrace_services.formats.declared import Declared
from headrace_services.formats.jsonlines import JsonLines
from support.world import document

AMOUNT = Declared(types={"after.amt": "decimal"})
LONG = "12345678901234567.891"
SUM = """<pipeline from="in" to="out"><window time="ts" size="1h">
  <aggregate name="total">sum(after.amt)</aggregate></window></pipeline>"""
STREAMS = '<streams><stream name="in"><field name="after.amt" type="decimal"/></stream></streams>'


def reader(declared):
    return JsonLines(MemorySource(b"", ""), declared)


def decode(declared, *lines):
    return reader(declared).decode("\n".join([*lines, ""]).encode(), {}, 0)


def events(decoded):
    lines = jsonrows.padded_lines(tables.concat_unmarked(decoded.tables)).splitlines()
    return [json.loads(line, parse_float=Decimal) for line in lines]


@pytest.mark.parametrize("other", ["null", "{}", '{"id":1}', '"gone"', "[1]", "7"])
def test_a_nested_decimal_keeps_its_digits_whatever_other_events_have(other):
    decoded = decode(
        AMOUNT,
        f'{{"after":{{"amt":{LONG}}}}}',
        f'{{"after":{other}}}',
        '{"after":{"amt":"junk"}}',
        '{"after":{"amt":"0.10"}}',
        "{}",
    )
    first, second, third, last = events(decoded)
    assert [row["after"]["amt"] for row in (first, third)] == [Decimal(LONG), Decimal("0.1")]
    assert second["after"] in (json.loads(other), {"amt": None}, {"amt": None, "id": 1})
    assert last == {"after": None}
    (reject,) = decoded.rejects
    assert reject.line == 2
    assert "'after.amt'" in reject.reason


def test_a_path_adds_no_column():
    assert events(decode(AMOUNT, '{"id":1}')) == [{"id": 1}]


def test_every_reading_of_a_path_is_converted():
    line = '{"a.b.c":"1","a.b":{"c":"2"},"a":{"b":{"c":"3","d":"4"}}}'
    assert events(decode(Declared(types={"a.b.c": "int"}), line)) == [
        {"a.b.c": 1, "a.b": {"c": 2}, "a": {"b": {"c": 3, "d": "4"}}}
    ]


def test_a_member_of_a_field_that_is_declared_json_keeps_its_digits():
    declared = Declared(types={"after.amt": "decimal", "after": "json"})
    decoded = decode(declared, f'{{"after":{{"amt":{LONG}}}}}')
    assert events(decoded) == [{"after": {"amt": Decimal(LONG)}}]


def test_a_chunk_with_a_declared_path_is_not_stored_as_text():
    line = json.dumps({"after": {"amt": 0.1}} | dict.fromkeys("abcdefgh", 1)) + "\n"
    content = line.encode() * 100
    assert reader(Declared()).skim(content, {}, 0, frozenset({"after"}), 1)
    assert reader(AMOUNT).skim(content, {}, 0, frozenset({"after"}), 1) is None


@pytest.mark.parametrize("is_arrow", [False, True])
def test_nested_times_follow_their_declarations_and_the_zone(is_arrow):
    declared = Declared(
        types={"a.at": "dateTime", "a.note": "string"},
        formats={"a.at": "%Y-%d-%m %H:%M"},
        timezone="Europe/Oslo",
    )
    event = {"a": dict.fromkeys(("at", "note", "other"), "2026-01-03 09:00")}
    table = pa.Table.from_pylist([event])
    decoded = (
        Arrow(declared).decode(table, {}, 0) if is_arrow else decode(declared, json.dumps(event))
    )
    assert decoded.tables[0]["a"].type["at"].type == tables.TIME
    assert events(decoded)[0]["a"] == {
        "at": "2026-03-01T08:00:00Z",
        "note": "2026-01-03 09:00",
        "other": "2026-01-03T08:00:00Z",
    }


def test_arrow_keeps_the_types_of_other_members_and_rejects_whole_rows():
    rows = [{"after": {"amt": amount, "raw": b"\xff"}} for amount in (LONG, "junk")]
    decoded = Arrow(AMOUNT).decode(pa.Table.from_pylist([*rows, {}]), {}, 0)
    (table,) = decoded.tables
    assert tables.visible(table) == ["after"]
    assert table["after"].to_pylist() == [{"amt": Decimal(LONG), "raw": b"\xff"}, None]
    assert [reject.line for reject in decoded.rejects] == [1]


@pytest.mark.parametrize(
    ("name", "other"), [("in.jsonl", None), ("in.jsonl", {}), ("in.parquet", None)]
)
def test_a_window_sums_a_nested_decimal_exactly(world, name, other):
    rows = [{"ts": 1772352600, "after": after} for after in ({"amt": 0.1}, other, {"amt": 0.2})]
    pq.write_table(pa.Table.from_pylist(rows), file := io.BytesIO())
    world.feed("in", file.getvalue() if name == "in.parquet" else rows, name)
    world.run(document(SUM, more=STREAMS))
    assert [row["total"] for row in world.rows("out")] == [0.3]


@pytest.mark.parametrize("together", [True, False])
def test_a_nested_decimal_is_exact_beside_a_parent_that_is_no_object(together):
    given = [{"amt": "0.1"}, "gone", {"amt": 0.2}, [1], {"amt": LONG}]
    rows = [json.dumps({"ts": "2026-03-01T00:00:00Z", "after": after}) for after in given]
    chunks = [rows] if together else [[row] for row in rows]
    whole = null_padding.concat_events(
        table for chunk in chunks for table in decode(AMOUNT, *chunk).tables
    )
    triple = Fragment(columns={"v": Expression("after.amt * 3")})
    result = projection.apply([triple], whole, {}).rows
    assert tables.visible(result) == ["ts", "after", "v"]
    values = result["v"].to_pylist()
    assert values == [Decimal("0.3"), None, Decimal("0.6"), None, Decimal(LONG) * 3]

    replaced = Fragment(columns={"after": Expression("{amt: 'text'}")})
    read = Fragment(columns={"v": Expression("after.amt")})
    assert projection.apply([replaced, read], whole, {}).rows["v"].to_pylist() == ["text"] * 5


def test_a_derived_stream_sums_it_exactly(world):
    given = [{"amt": "0.1"}, "gone", {"amt": 0.2}, {"amt": LONG}]
    world.feed("in", [{"ts": "2026-03-01T00:00:00Z", "after": after} for after in given])
    copy = """<pipeline from="in" to="mid"><filter where="ts is not null"/></pipeline>"""
    total = SUM.replace('from="in"', 'from="mid"')
    world.run(document(f"<parallel>{copy}{total}</parallel>", more=STREAMS))
    assert '"total":12345678901234568.191' in (world.folder / "out.jsonl").read_text()
