"""How the records of each file format become events, and how events become output files."""

import csv
import gzip
import io
import json
import re
from collections import defaultdict
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from support.shell import outside_data
from support.world import World, document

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
    {"at": "2026-03-01T13:00:00Z", "code": "12", "v": -1, "ok": False, "note": "NA"},
]
CSV = 'at,code,n,v,ok,note\n2026-03-01 12:00:00,007,1,2.5,true,"a, ""b""\nc"\n2026-03-01T14:00:00+01:00,12,NA,-1,FALSE,NA\n'
EUROPEAN = (
    "Report;;;;;;\r\n;;;;;;\r\nat;code;n;v;ok;note;\r\n"
    '2026-03-01 12:00;007;1;2,5;true;"a, ""b""\nc";\r\n;;;;;;\r\n2026-03-01 13:00;12;;-1;false;NA;\r\n'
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


def test_bad_csv_records_spoil_no_others(world):
    good = "".join(f"{i},x\n" for i in range(40))
    rows, dead = ingested(
        world, f'n,s\n1,"open\n{good}oops,x\n1,2,3\n5,5" disk\n'.encode() + b"6,\xff\n", "in.csv"
    )
    assert (len(rows), rows[-1]) == (41, {"n": 5, "s": '5" disk'})
    assert [letter["reason"][:19] for letter in dead] == [
        "line 2: a quote is ",
        "line 43: the field ",
        "line 44: it has 3 c",
        "line 46: not UTF-8 ",
    ]


@pytest.mark.parametrize("size", [30, 45, 64])
def test_a_quoted_line_break_survives_any_cut(world, set_batch_bytes, size):
    set_batch_bytes(size)
    rows, dead = ingested(world, "n,s\n0,z\n" + '1,"a\n,""b\n"\n' * 20, "in.csv")
    assert (rows[1:], dead) == ([{"n": 1, "s": 'a\n,"b\n'}] * 20, [])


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


@pytest.mark.parametrize(
    "content",
    [
        "n;v\n1\u00a0000;1\u00a0041,75\n750;2\n",
        "n;v\n1.000;1.041,75\n750;2\n",
        'n,v\n"1,000","1,041.75"\n750,2\n',
    ],
)
def test_marks_between_thousands(world, content):
    assert ingested(world, content, "in.csv")[0] == [{"n": 1000, "v": 1041.75}, {"n": 750, "v": 2}]


@pytest.mark.parametrize(
    "days",
    [
        ["1/3/2026", "14/3/2026"],
        ["3/1/2026", "03/14/2026"],
        ["01.03.2026", "14.03.2026"],
        ["2026/3/1", "2026/03/14"],
    ],
)
def test_dates_in_any_order_that_the_file_makes_plain(world, days):
    rows, _ = ingested(world, "day,at\n" + "".join(f"{day},{day} 8:10\n" for day in days), "in.csv")
    assert rows == [{"day": day, "at": f"{day}T08:10:00Z"} for day in ("2026-03-01", "2026-03-14")]


def refusal(world, content, name="in.csv"):
    world.feed("in", content, name)
    assert world.run(document(COPY))["state"] == "stopped"
    return str(world.job.file_error)


@pytest.mark.parametrize(
    ("content", "attribute", "row"),
    [
        ("day\n01/02/2026\n", 'dates="day-first"', {"day": "2026-02-01"}),
        ("day\n01/02/2026\n", 'dates="month-first"', {"day": "2026-01-02"}),
        ("a;b\n1,234;x\n", 'decimal=","', {"a": 1.234, "b": "x"}),
        ("a;b\n1.234;x\n", 'decimal=","', {"a": 1234, "b": "x"}),
        ("a;b\n1,234;x\n", 'decimal="."', {"a": 1234, "b": "x"}),
        ("id,v\n1,20,5\n2,21,5\n", 'unnamed="last"', {"id": 1, "v": 20, "column_3": 5}),
        ("a,b\nx,1,2\ny,3,4\n", 'unnamed="first"', {"column_1": "x", "a": 1, "b": 2}),
    ],
)
def test_what_is_ambiguous_gets_a_message_with_the_attribute_that_settles_it(
    tmp_path, content, attribute, row
):
    assert attribute in refusal(World(tmp_path), content)
    assert ingested(World(tmp_path), content, "in.csv", attributes=attribute)[0][0] == row


def test_the_order_of_dates_may_show_only_far_into_a_file(world):
    rows, _ = ingested(world, "day\n" + "01/02/2026\n" * 300_000 + "13/02/2026\n", "in.csv")
    assert (rows[0], rows[-1]) == ({"day": "2026-02-01"}, {"day": "2026-02-13"})


@pytest.mark.parametrize(
    ("content", "attributes"),
    [
        ('"a b","c.d"\n"1",7,8\n"2",7,8\n', ""),
        ("# by us, today\n# and more\na b,c.d\n7,8\na b,c.d\n", ""),
        ("sep=;\na b;c.d\n7;8\n", ""),
        ("made,by,us\na b:c.d\n7:8\n", 'skip="1" separator=":"'),
    ],
)
def test_headers_as_r_excel_and_people_write_them(world, content, attributes):
    assert ingested(world, content, "in.csv", attributes=attributes)[0][0].items() >= {
        ("a b", 7),
        ("c.d", 8),
    }


SPELLINGS = [
    "1 Mar 2026 13:05",
    "March 1, 2026 1:05 PM",
    "2026-03-01 01:05:00 PM",
    "2026-03-01 14:05:00 +0100",
]


@pytest.mark.parametrize("text", SPELLINGS)
def test_times_in_words_and_with_offsets(world, text):
    assert ingested(world, f'at\n"{text}"\n', "in.csv")[0] == [{"at": "2026-03-01T13:05:00Z"}]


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
    assert "format=" in letter["reason"]


def test_a_number_is_a_time_where_its_size_shows_its_unit(world):
    world.feed("in", [{"t": t} for t in (1772370300, 1772370300000, 1772370300000000, 20260301)])
    window = '<window time="t" size="1m"><aggregate name="n">count(*)</aggregate></window>'
    world.run(document(f'<pipeline from="in" to="out">{window}</pipeline>'))
    assert [(row["window_start"], row["n"]) for row in world.rows("out")] == [
        ("2026-03-01T13:05:00Z", 3)
    ]
    assert 'format="epoch-s"' in world.rows("dead_letters")[0]["reason"]


def test_a_year_of_air_quality_as_a_european_spreadsheet_saved_it(world):
    content = outside_data("airquality/AirQualityUCI.csv").read_bytes()
    header, *records = csv.reader(content.decode().splitlines(), delimiter=";")
    days = defaultdict(list)
    for record in filter(any, records):
        numbers = [float(cell.replace(",", ".")) for cell in record[2:15]]
        days["-".join(reversed(record[0].split("/")))].append(numbers)
    names = header[2:15]
    world.feed("in", content, "air.csv")
    means = "".join(f'<aggregate name="{name}">avg(`{name}`)</aggregate>' for name in names)
    world.run(
        document(
            f'<pipeline from="in" to="out"><emit to="all"/><window time="Date" size="1d">{means}</window></pipeline>',
            more='<streams><stream name="in" missing="-200"/></streams>',
        )
    )
    events = world.rows("all")
    assert (len(events), world.rows("dead_letters")) == (9357, [])
    assert {type(event[name]) for event in events for name in names} == {int, float, type(None)}
    assert [row["window_start"][:10] for row in world.rows("out")] == list(days)
    for row, numbers in zip(world.rows("out"), days.values(), strict=True):
        known = ([n for n in column if n != -200] for column in zip(*numbers, strict=True))
        assert [row[name] for name in names] == pytest.approx(
            [sum(ns) / len(ns) if ns else None for ns in known]
        )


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


def test_declared_marks_for_missing(world):
    assert ingested(world, "a;b\n-200;1\n1,5;-200,0\n", "in.csv", attributes='missing="-200"')[
        0
    ] == [{"b": 1}, {"a": 1.5}]


@pytest.mark.parametrize("name", ["in.jsonl", "in.json", "in.csv"])
def test_an_empty_file_is_an_empty_stream(world, name):
    assert ingested(world, "", name) == ([], [])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("in.csv", "1,2\n3,4\n", "no header"),
        ("in.csv", "name,note\nann,hi, there\nbob,yes, no\n", "quote cells"),
        ("in.csv", "a,b\n1,2,3,4\n2,3,4,5\n3,4,5,6\n", "names all 4 columns"),
        ("in.csv", "a,b\n1,2\n".encode("utf-16"), "UTF-8"),
        ("in.json", '[{"a": 1},\n', "not one JSON value"),
        ("in.parquet", "PAR1 and no more", "Parquet"),
        ("in.gz", gzip.compress(b'{"a": 1}\n' * 9, mtime=0)[:-9], "cut short"),
    ],
    ids=range(7),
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
