"""How the records of each file format become events, and how events become output files."""

import csv
import gzip
import io
import json
import re
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from support.world import document

COPY = '<pipeline from="in" to="out"/>'


def ingested(world, content, name="in.jsonl", fields="", attributes=""):
    """Read a file into a stream, and return its events and the dead letters."""
    world.feed("in", content, name)
    run = world.run(
        document(COPY, more=f'<streams><stream name="in" {attributes}>{fields}</stream></streams>')
    )
    assert run["state"] == "finished", world.job.file_error
    return [present(row) for row in world.rows("out")], world.rows("dead_letters")


def present(value):
    """A field that is NULL is the same as one that is absent."""
    if isinstance(value, dict):
        return {name: present(inner) for name, inner in value.items() if inner is not None}
    return [present(inner) for inner in value] if isinstance(value, list) else value


CLEAN = [
    {
        "at": "2026-03-01T12:00:00Z",
        "code": "007",
        "n": 1,
        "v": 2.5,
        "ok": True,
        "note": 'a, "b"\nc',
    },
    {"at": "2026-03-01T13:00:00Z", "code": "012", "v": -1, "ok": False, "note": "NA"},
]
CSV = 'at,code,n,v,ok,note\n2026-03-01 12:00:00,007,1,2.5,true,"a, ""b""\nc"\n2026-03-01T14:00:00+01:00,012,NA,-1,FALSE,NA\n'
EUROPEAN = (
    "Report;;;;;;\r\n;;;;;;\r\nat;code;n;v;ok;note;\r\n"
    '2026-03-01 12:00;007;1;2,5;true;"a, ""b""\nc";\r\n;;;;;;\r\n2026-03-01 13:00;012;;-1;false;NA;\r\n'
)


def parquet(table):
    pq.write_table(table, sink := io.BytesIO())
    return sink.getvalue()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("in.jsonl", CLEAN),
        ("in.json", CLEAN),
        ("in.json", json.dumps(CLEAN, indent=2)),
        ("in", "\ufeff" + json.dumps(CLEAN)),
        ("in.csv", CSV),
        ("in.txt", "\ufeffA title\n\n" + CSV + "\n\n"),
        ("in.csv", EUROPEAN),
        ("in.csv", re.sub(",(?! )", ", ", CSV)),
        ("in.csv", CSV.replace("\n", "\r")),
        ("in.csv.gz", gzip.compress(CSV.encode(), mtime=0)),
        ("in.parquet", parquet(pa.Table.from_pylist(CLEAN))),
    ],
    ids=range(11),
)
def test_every_format_gives_the_same_events(world, name, content):
    assert ingested(world, content, name) == (CLEAN, [])


FIELDS = '<field name="v" type="double"/><field name="id" type="string"/><field name="at" type="dateTime"/><field name="n" type="int"/>'
LOOSE = [
    {"v": "21.5", "id": 12, "at": "2026-03-01T12:00:00+02:00", "n": "007"},
    {"v": "warm", "id": 1, "at": "2026-03-01", "n": "1"},
]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("in.jsonl", LOOSE),
        ("in.parquet", parquet(pa.Table.from_pylist(LOOSE))),
        ("in.csv", "v,id,at,n\n21.5,12,2026-03-01T12:00:00+02:00,007\nwarm,1,2026-03-01,1\n"),
    ],
    ids=range(3),
)
def test_declared_fields_fix_types(world, name, content):
    rows, (letter,) = ingested(world, content, name, FIELDS)
    assert rows == [{"v": 21.5, "id": "12", "at": "2026-03-01T10:00:00Z", "n": 7}]
    assert "warm" in letter["record"]
    assert "'v'" in letter["reason"]


def refusal(world, content, name="in.csv"):
    world.feed("in", content, name)
    assert world.run(document(COPY))["state"] == "stopped"
    return str(world.job.file_error)


@pytest.mark.parametrize("name", ["in.csv", "in.jsonl"])
@pytest.mark.parametrize(
    ("value", "form"),
    [
        (1772370300, ""),
        (1772370300000, ""),
        ("1772370300.0", ""),
        (1772370300000, "epoch-ms"),
        (46082.545138889, "spreadsheet"),
        ("1.3.26 13h05", "%d.%m.%y %Hh%M"),
    ],
)
def test_a_declared_time_is_read_by_its_format_or_its_size(world, name, value, form):
    values = [value] * 3000 + ["never"]
    content = (
        "at\n" + "".join(f"{v}\n" for v in values)
        if name == "in.csv"
        else [{"at": v} for v in values]
    )
    field = '<field name="at" type="dateTime"' + f' format="{form}"' * bool(form) + "/>"
    rows, (letter,) = ingested(world, content, name, field)
    assert rows == [{"at": "2026-03-01T13:05:00Z"}] * 3000
    assert "format" in letter["reason"]


def test_a_number_is_a_time_where_its_size_shows_its_unit(world):
    world.feed("in", [{"t": t} for t in (1772370300, 1772370300000, 1772370300000000, 86_400)])
    window = '<window time="t" size="1m"><aggregate name="n">count(*)</aggregate></window>'
    world.run(document(f'<pipeline from="in" to="out">{window}</pipeline>'))
    assert [(row["window_start"], row["n"]) for row in world.rows("out")] == [
        ("2026-03-01T13:05:00Z", 3)
    ]
    assert 'format="epoch-s"' in world.rows("dead_letters")[0]["reason"]


def test_decimals_and_nanoseconds_stay_exact(world):
    times = pa.array([1_767_225_600_123_456_789], pa.timestamp("ns", "Europe/Oslo"))
    world.feed(
        "in",
        parquet(
            pa.table({"t": times, "d": [Decimal("12345678901234567.89")], "e": [Decimal("-0.5")]})
        ),
        "in.parquet",
    )
    world.run(document('<pipeline from="in" to="out"><filter where="hour(t) = 0"/></pipeline>'))
    assert (
        world.folder / "out.jsonl"
    ).read_text() == '{"t":"2026-01-01T00:00:00.123456789Z","d":12345678901234567.89,"e":-0.5}\n'


@pytest.mark.parametrize("name", ["in.jsonl", "in.json", "in.csv"])
def test_an_empty_file_is_an_empty_stream(world, name):
    assert ingested(world, "", name) == ([], [])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("in.json", '[{"a": 1},\n', "not one JSON value"),
        ("in.parquet", "PAR1 and no more", "Parquet"),
        ("in.gz", gzip.compress(b'{"a": 1}\n' * 9, mtime=0)[:-9], "cut short"),
    ],
    ids=range(3),
)
def test_a_file_that_cannot_be_read_stops_the_run_and_names_the_cause(
    world, name, content, message
):
    assert message in refusal(world, content, name)


def test_output_formats_hold_every_column_and_keep_text_as_text(world, set_batch_bytes):
    set_batch_bytes(20)
    world.feed("in", [{"n": 1}, {"n": 2.5, "s": "=1+1", "o": {"a": [1]}}, {"s": "-5"}])
    names = ["o.csv", "o.json", "o.parquet", "o.jsonl.gz"]
    stages = "<derive name=\"inf\">cast('inf' as double)</derive>"
    world.run(
        document(f'<pipeline from="in" to="out">{stages}</pipeline>'),
        outputs=[f"out={world.folder / name}" for name in names],
    )
    expected = [{"n": 1}, {"n": 2.5, "s": "=1+1", "o": {"a": [1]}}, {"s": "-5"}]
    assert present(json.loads((world.folder / "o.json").read_text())) == expected
    assert (
        present(
            [
                json.loads(line)
                for line in gzip.decompress((world.folder / "o.jsonl.gz").read_bytes()).splitlines()
            ]
        )
        == expected
    )
    assert (
        present(pq.read_table(world.folder / "o.parquet").drop_columns("inf").to_pylist())
        == expected
    )
    cells = list(csv.DictReader((world.folder / "o.csv").read_text().splitlines()))
    assert [(row["n"], row["s"], row["o"]) for row in cells] == [
        ("1", "", ""),
        ("2.5", "'=1+1", '{"a":[1]}'),
        ("", "-5", ""),
    ]
