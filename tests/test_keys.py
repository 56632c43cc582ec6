"""Equal values are equal keys, and a path names a column wherever one is named."""

import random
from datetime import UTC, date, datetime
from decimal import Decimal
from uuid import UUID

import pyarrow as pa
import pytest

from headrace_engine.rows import columns, jsonrows, key_parts, tables
from support.world import World, activity, document
from test_times import VALUES, mutated

EIGHT = datetime(2026, 3, 1, 8, tzinfo=UTC)
ID = UUID("a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11")
EQUAL_VALUES = [
    [
        *(pa.scalar(EIGHT, pa.timestamp(unit, "UTC")) for unit in ("s", "ms", "us", "ns")),
        pa.scalar(EIGHT, pa.timestamp("us", "Asia/Tokyo")),
        "2026-03-01T08:00Z",
        "2026-03-01T09:00:00+01:00",
        "2026-02-28T23:00:00.000-0900",
        "2026-03-01 08:00:00",
        "2026-03-01t08:00:00,000000000z",
        "20260301T080000Z",
        "2026-060T08Z",
        "2026-03-01 08:00:00 UTC",
        "2026-03-01T09:00+01:00[Europe/Oslo]",
        "01/Mar/2026:09:00:00 +0100",
        "Sun, 01 Mar 2026 08:00:00 GMT",
        "2026-W09-7T08:00Z",
        "2026/03/01 08:00:00",
        "[01/Mar/2026:09:00:00 +0100]",
        "Sun Mar  1 09:00:00 CET 2026",
        "Sunday, 01-Mar-26 08:00:00 GMT",
        "2026-03-01 09:00:00 +0100 CET m=+0.250000001",
        "Sun Mar 01 2026 09:00:00 GMT+0100 (Central European Standard Time)",
        "March 1, 2026 8:00\u202fAM",
    ],
    [
        pa.scalar(int(EIGHT.timestamp()) * 10**9 + 100, pa.timestamp("ns", "UTC")),
        "2026-03-01T08:00:00.0000001Z",
    ],
    [date(2026, 3, 1), EIGHT.replace(hour=0), "2026-03-01", "2026-W09-7", "2026-02-28T24:00Z"],
    [date(2026, 3, 2), "2 Mar 2026", "2026/03/02", "02MAR2026"],
    [7, 7.0, Decimal("7.00"), pa.scalar(7, tables.DECIMAL), pa.scalar(7, pa.uint64()), "7"],
    [1.5, Decimal("1.50"), "1.5"],
    [0, 0.0, -0.0, pa.scalar(0, tables.DECIMAL)],
    [1e21, Decimal(10**21), str(10**21)],
    [1e-7, Decimal("0.00000010")],
    [12345678901.5, Decimal("12345678901.50")],
    [2**60, float(2**60)],
    [2**60 + 1, Decimal(2**60 + 1)],
    [
        pa.scalar(90 * 10**6, pa.duration("us")),
        pa.scalar(90 * 10**9, pa.duration("ns")),
        pa.scalar((0, 0, 90 * 10**9), pa.month_day_nano_interval()),
        "00:01:30",
    ],
    [pa.scalar(ID.bytes, pa.uuid()), str(ID), str(ID).upper()],
    [{"at": EIGHT, "n": 7.0, "none": None}, {"n": Decimal("7.00"), "at": "2026-03-01T09:00+01"}],
    *([text] for text in ("007", "7.00", "1.50", "1e21", "20260301", "2026-060", "a", "A", "")),
    *([text] for text in ("2026.3.1", "2026-3-1", "2026W097", "2026060 08", "1772352000", "2026")),
    *([f"2026-03-01T08:00Z{rest}"] for rest in (" web", " (retry)", "[worker1]", " ")),
    *([text] for text in ("2026-03-01T07:00-1", "2026-03-01T07-01", "1234/5/6", "1234/05/06")),
    ["2026-03-01 08:00 BST"],
    ["2026-02-30T08:00Z"],
    ["2026-02-30T08:00:00Z"],
    [None],
]
"""Each list has the ways in which one value may come."""


def column(value):
    return pa.repeat(value, 1) if isinstance(value, pa.Scalar) else pa.array([value])


def keys(values):
    return columns.key_text([values], len(values)).to_pylist()


def test_equal_values_have_one_key_and_no_others_have_it():
    found = [{keys(column(value))[0] for value in values} for values in EQUAL_VALUES]
    assert [each for each in found if len(each) > 1] == []
    assert len(set.union(*found)) == len(EQUAL_VALUES)


def test_a_value_s_key_does_not_depend_on_the_rest_of_its_column():
    parts = [column(value) for values in EQUAL_VALUES for value in values]
    for chosen in parts, [part for part in parts if part.type == pa.string()]:
        whole = tables.concat_unmarked(pa.table({"k": part}) for part in chosen)["k"]
        assert keys(whole) == [keys(part)[0] for part in chosen]
    as_json = [keys(jsonrows.json_column(part)) for part in parts]
    assert as_json == [keys(part) for part in parts]


def test_durations_that_differ_by_a_nanosecond_are_different_keys():
    assert len(set(keys(pa.array([-1, 0, 1, 2], pa.duration("ns"))))) == 4


def test_a_text_has_the_same_key_alone_and_in_a_column():
    rng = random.Random(1)
    texts = [value for value in VALUES if isinstance(value, str)]
    texts += [mutated(rng, text) for text in texts * 10]
    assert keys(pa.array(texts)) == [key_parts.canonical_text(text) for text in texts]


def run(world, stages, events, more=""):
    world.feed("in", events)
    result = world.run(document(f'<pipeline from="in" to="out">{stages}</pipeline>', more=more))
    assert result["state"] == "finished"
    return result


@pytest.mark.parametrize("spans", ['size="1h"', 'gap="1h"'])
def test_a_window_has_one_row_for_all_spellings_of_a_key(tmp_path, set_batch_bytes, spans):
    spelt = ["2026-03-01T08:00Z", 10, "2026-03-01T09:00+01:00", 9, "2026-03-01T08:00Z", "9", 9.0]
    events = [{"t": "2026-03-01T08:00Z", "k": k, "n": n} for n, k in enumerate(spelt)]
    stage = f"""<window time="t" {spans} by="k"><aggregate name="rows">count(*)</aggregate>
      <aggregate name="last">max(n)</aggregate></window>"""
    for size in 60, 100_000:
        set_batch_bytes(size)
        run(world := World(tmp_path), stage, events)
        found = sorted((row["rows"], row["last"]) for row in world.rows("out"))
        assert found == [(1, 1), (3, 4), (3, 6)]


@pytest.mark.parametrize("stage", ['lookup from="prices"', 'join with="prices"'])
def test_a_window_s_start_matches_a_time_from_csv_and_from_json(tmp_path, stage):
    window = '<window time="t" size="1h"/>'
    for content, name in (
        ("hour,price\n2026-03-01 08:00:00,41.5\n", "in.csv"),
        ([{"hour": "2026-03-01T09:00+01:00", "price": 41.5}], "in.jsonl"),
    ):
        (world := World(tmp_path)).feed("prices", content, name)
        run(
            world, f'{window}<{stage} on="window_start=hour" as="p"/>', [{"t": "2026-03-01T08:30Z"}]
        )
        assert [row["p"]["price"] for row in world.rows("out")] == [41.5]


def change(key, minute, v, **more):
    return {"after": {"id": key, "at": f"2026-03-01T08:{minute:02}Z", "v": v, **more}}


CHANGES = [change(1, 0, 5), change(2, 1, 20), change(1, 2, 7), change(1, 2, 7)]
AS_JSON = '<streams><stream name="in"><field name="after" type="json"/></stream></streams>'


@pytest.mark.parametrize("declared", ["", AS_JSON], ids=["struct", "json"])
def test_paths_work_in_each_stage(world, declared):
    world.feed("names", [{"of": {"id": 1}, "name": "one"}])
    world.feed("notes", [{"of": {"id": 1, "at": "2026-03-01T08:02Z"}, "note": "late"}])
    stages = """
      <dedupe by="after.id" time="after.at" within="1m"/>
      <previous of="after.v" by="after.id" as="before"/>
      <mine using="scale" of="after.v" by="after.id" time="after.at"/>
      <lookup from="names" on="after.id=of.id" as="known"/>
      <join with="notes" on="after.id=of.id" time="after.at=of.at" within="1m" type="left" as="p"/>
      <select columns="after.v before known.name p.note"/>"""
    result = run(world, stages, CHANGES, declared)
    assert sorted(world.rows("out"), key=lambda row: row["after.v"]) == [
        {"after.v": 5, "before": None, "known.name": "one", "p.note": None},
        {"after.v": 7, "before": 5, "known.name": "one", "p.note": "late"},
        {"after.v": 20, "before": None, "known.name": None, "p.note": None},
    ]
    assert not any(each.get("absent_columns") for each in result["activities"])


def test_later_stages_name_a_window_s_key_by_the_same_path(world):
    world.serve("s", lambda call: {"echo": call.body["id"]})
    stages = """
      <window time="after.at" size="1m" by="after.id">
        <aggregate name="v">last(after.v order by after.at) + after.id</aggregate></window>
      <window time="window_start" size="1h" by="after.id"><aggregate name="v">sum(v)</aggregate></window>
      <filter where="after.id = 1"/>
      <invoke service="s" operation="o" each="row"><parameter name="id" expr="after.id"/></invoke>
      <select columns="after.id v echo"/>"""
    run(world, stages, CHANGES)
    assert world.rows("out") == [{"after.id": 1, "v": 14, "echo": 1}]


def test_an_alert_is_keyed_by_a_path(world):
    stages = """
      <alert name="high" when="after.v > 6" by="after.id" time="after.at" message="{after.v}"/>
      <alert name="quiet" absent="30s" by="after.id" time="after.at" message="{after.v}"/>"""
    run(world, stages, CHANGES[:2])
    found = [(event["name"], event["key"], event["message"]) for event in world.rows("alerts")]
    assert found == [("high", {"after.id": 2}, "20"), ("quiet", {"after.id": 1}, "5")]


def test_a_column_with_a_dot_in_its_name_wins_where_a_row_has_it(tmp_path, set_batch_bytes):
    events = [{"a.b": 1, "a": {"b": 2}}, {"a": {"b": 1}}, {"a": {"b": 2}}, {"a.b": "x"}]
    for size in 20, 100_000:
        set_batch_bytes(size)
        run(world := World(tmp_path), '<dedupe by="a.b"/><select columns="a.b"/>', events)
        assert world.rows("out") == [{"a.b": 1}, {"a.b": 2}, {"a.b": "x"}]


@pytest.mark.parametrize("declared", ["", AS_JSON], ids=["struct", "json"])
def test_unnest_takes_a_list_out_of_an_object(world, declared):
    stages = '<unnest column="after.items"/><derive name="sku">after.items.sku</derive>'
    run(world, stages, [{"after": {"id": 1, "items": [{"sku": "a"}, None]}}], declared)
    found = [(row["after"]["id"], row["after.items"], row["sku"]) for row in world.rows("out")]
    assert found == [(1, {"sku": "a"}, "a"), (1, None, None)]


def test_a_path_whose_column_is_missing_is_reported(world):
    result = run(world, '<dedupe activityID="d" by="afetr.id"/>', CHANGES)
    assert activity(result, "d")["absent_columns"] == ["afetr.id"]
