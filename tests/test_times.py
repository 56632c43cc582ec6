"""The reader of times: what it takes, what it refuses, and that columns agree with single values."""

import random
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import duckdb
import pyarrow as pa
import pytest

from headrace_dscl.errors import InvalidError
from headrace_dscl.expressions import Expression
from headrace_dscl.times import as_datetime, read_time
from headrace_dscl.times.errors import UnreadableTimeError
from headrace_dscl.values import conform, format_time
from headrace_engine.rows import projection, tables
from headrace_engine.rows.times import TimeReader
from headrace_services.formats.bare_times import with_zone
from headrace_services.formats.declared import Declared
from headrace_services.formats.times import read_times, refusal

SPELLINGS = {
    "2026-03-01T08:10:00Z": [
        "2026-03-01T08:10:00Z", "2026-03-01t08:10:00z", "2026-03-01 08:10", " 2026-03-01T08:10Z\n",
        "20260301T081000Z", "20260301T0910+01", "2026-060T08:10Z", "2026060T0810Z",
        "2026-W09-7T08:10Z", "2026W097T081000Z", "+002026-03-01T08:10:00Z",
        "2026-03-01T13:40:00+05:30", "2026-03-01T13:40:00+0530", "2026-03-01T03:10:00\u221205:00",
        "2026-03-01T08:10:00-00:00", "2026-03-01 09:03:28+00:53:28",
        "2026-03-01T09:10:00+01:00[Europe/Oslo]", "2026-03-01T09:10[Europe/Oslo][u-ca=iso8601]",
        "2026-03-01T08:10:00Z[!Europe/Oslo]", "2026-03-01 09:10:00 Europe/Oslo",
        "01/Mar/2026:09:10:00 +0100", "[01/Mar/2026:09:10:00 +0100]", "2026/03/01 08:10:00",
        "Sun, 1 Mar 2026 00:10:00 -0800 (PST)", "Sun, 01 Mar 2026 08:10:00 GMT",
        "Sunday, 01-Mar-26 08:10:00 GMT", "Sun Mar  1 08:10:00 2026", "Sun Mar  1 09:10:00 CET 2026",
        "Sun Mar  1 08:10:00 AM UTC 2026", "Sun 01 Mar 2026 05:10:00 PM JST",
        "Sun  1 Mar 08:10:00 GMT 2026", "Sun Mar 1 09:10:00 2026 +0100",
        "Sun Mar 01 09:10:00 +0100 2026", "Sun Mar  1 12:10:00 +04 2026",
        "2026-03-01 09:10:00 +0100 CET m=+0.000012345", "2026-03-01 12:10:00 +0400 +04",
        "2026-03-01 09:10:00 +0100 BST", "2026-03-01 09:10:00 GMT+1", "2026-03-01 11:10:00 MSK",
        "Sun Mar 01 2026 09:10:00 GMT+0100 (Central European Standard Time)",
        "Mar 1, 2026, 8:10:00\u202fAM", "March 1st, 2026 at 8:10 a.m.", "2026-3-1 8:10",
        "2026-Mar-01 08:10:00", "1772352600", "1772352600000", 1772352600, 1772352600.0,
        1772352600 * 10**3, 1772352600 * 10**6, 1772352600 * 10**9,
    ],
    "2026-03-01T08:10:00.123Z": [
        "2026-03-01 08:10:00,123", "2026-03-01 09:10:00.123+01", "2026-03-01 08:10:00.123 UTC",
        "01-Mar-2026 08:10:00.123", "[Sun Mar 01 08:10:00.123000 2026]", "1772352600.123",
        1772352600.123, "1.772352600123e9",
    ],
    "2026-03-01T08:10:00.999999Z": [
        "2026-03-01T08:10:00.999999999Z", "2026-03-01T08:10:00,9999999999Z", 1772352600999999999,
        "1772352600999999999",
    ],
    "2026-03-01T00:00:00Z": [
        "2026-03-01", "20260301", 20260301, "2026-03", "2026-060", "2026060", "2026-W09-7",
        "2026-02-28T24:00:00Z", "2026-02-28T24", "1 March 2026", "Mar 1, 2026 12:00 AM",
    ],
    "2026-01-01T00:00:00Z": ["2026"],
    "2026-02-23T00:00:00Z": ["2026-W09"],
    "2026-03-01T08:30:00Z": ["2026-03-01T08,5Z", "2026-03-01T08:30.0"],
    "2026-03-01T08:10:30Z": ["2026-03-01T08:10.5Z"],
    "2016-12-31T23:59:59.999999Z": ["2016-12-31T23:59:60Z", "2017-01-01T05:29:60.5+05:30"],
    "2026-07-01T20:00:00Z": ["2026-07-01 12:00:00 PST", "2026-07-01 21:00:00 CET"],
    "2100-07-01T10:00:00Z": ["2100-07-01T12:00[Europe/Oslo]"],
    "1969-12-31T23:59:59.999999Z": ["1969-12-31T23:59:59.999999999Z"],
    "9999-12-31T23:59:59.999999Z": ["9999-12-31T23:59:59.999999999Z"],
    "0001-01-01T00:00:00Z": ["0001-01-01T00:00:00Z"],
}  # fmt: skip
REFUSALS = {
    "2026-07-01 12:00:00 BST": "BST may be the time of Britain or Bangladesh",
    "Wed Jul 01 12:00:00 IST 2026": "IST may be",
    "2026-07-01 12:00:00 XYZ": "XYZ is not a known zone",
    "2026-07-01T12:00[Europe/Nowhere]": "no time zone is named",
    "2026-07-01T12:00+01:00[!Europe/Oslo]": "its offset is not that of Europe/Oslo",
    "2026-07-01T12:00Z[!u-ca=hebrew]": "critical",
    "2026-07-01T12:00+25:00": "no offset",
    "Mar  1 08:10:00": "it has no year",
    "01/03/2026 08:10": "the day or the month first",
    "2026-02-29T08:10:00Z": "no such date",
    "0000-01-01T08:10:00Z": "no such date",
    "2026-366": "no such date",
    "2026-03-01T24:00:01Z": "no such time of day",
    "2026-03-01T08:10:60Z": "no such time of day",
    "202603010810": 'format="%Y%m%d%H%M"/>, or epoch-ms',
    202603010810: 'format="%Y%m%d%H%M"/>, or epoch-ms',
    2026030108: 'format="%Y%m%d%H"/>, or epoch-s',
    2026030109.0: 'format="%Y%m%d%H"',
    20260301081000: 'format="%Y%m%d%H%M%S"',
    86400: "does not show its unit",
    -(2**63): "does not show its unit",
    1e300: "does not show its unit",
    "soon": "not a known spelling",
    "": "not a known spelling",
}
VALUES = [*(value for values in SPELLINGS.values() for value in values), *REFUSALS]


def texts_of(times):
    return [us and format_time(as_datetime(us)) for us in times.cast(pa.int64()).to_pylist()]


def computed(text, **variables):
    return projection.evaluate(Expression(text), variables)


@pytest.mark.parametrize("expected", SPELLINGS)
def test_a_variable_takes_each_spelling(expected):
    found = {value: conform(value, "dateTime") for value in SPELLINGS[expected]}
    assert found == dict.fromkeys(SPELLINGS[expected], expected)


@pytest.mark.parametrize("value", REFUSALS)
def test_a_refusal_names_its_cause(value):
    with pytest.raises(UnreadableTimeError) as refused:
        read_time(value)
    assert REFUSALS[value] in str(refused.value)


def mutated(rng, value):
    if not isinstance(value, str) or not value:
        return value
    at = rng.randrange(len(value))
    return value[:at] + rng.choice(["", *"0123456789:.,-+ TZ"]) + value[at + rng.randrange(2) :]


@pytest.mark.parametrize(
    "reader",
    [TimeReader(), TimeReader("Europe/London", "day-first"), TimeReader("Asia/Tokyo", "", True)],
)
def test_a_value_reads_the_same_alone_and_among_any_others(reader):
    rng = random.Random(1)
    pool = VALUES + [mutated(rng, value) for value in VALUES * 15]
    alone = {value: None if reader.refusal(value) else reader.read_one(value) for value in pool}
    batches = [[value] * 9 for value in pool[: len(VALUES) * 2]]
    for kind in str, int, float:
        alike = [value for value in pool if type(value) is kind]
        batches += [[*alike, None], [*[alike[0]] * 9, *alike]]
    for batch in batches:
        found = reader.read(pa.chunked_array([batch])).cast(pa.int64()).to_pylist()
        assert dict(zip(batch, found, strict=True)) == {value: alone.get(value) for value in batch}


@pytest.mark.parametrize("per_second", [1, 10**3, 10**6, 10**9])
def test_every_number_of_a_steady_stream_is_an_exact_time(per_second):
    numbers = pa.arange(1_772_352_000 * per_second, 1_772_352_000 * per_second + 20_000)
    expected = [number * 10**6 // per_second for number in numbers.to_pylist()]
    for values in numbers, numbers.cast(pa.string()):
        assert read_times(values, "time").cast(pa.int64()).to_pylist() == expected


@pytest.mark.parametrize("zone", ["Europe/Oslo", "America/Sao_Paulo", "Australia/Lord_Howe"])
def test_bare_times_get_their_zone_as_in_duckdb_in_any_year(zone):
    """That includes the hours that are skipped or repeated."""
    years = [datetime(year, 1, 1, tzinfo=UTC) for year in (1996, 2026, 2100)]
    clocks = [start + timedelta(minutes=30 * step) for start in years for step in range(17_520)]
    table = pa.table({"c": pa.array(clocks).cast(pa.timestamp("us")).cast(pa.string())})
    with duckdb.connect() as db:
        expected = db.from_arrow(table).project(f"epoch_us(c::timestamp at time zone '{zone}')")
        found = read_times(table["c"], "time", zone=zone).cast(pa.int64())
        assert found.equals(expected.to_arrow_table()[0])


@pytest.mark.parametrize(
    ("value", "time_format", "zone", "expected"),
    [
        ("2026-07-01 12:00 BST", "", "Europe/London", "2026-07-01T11:00:00Z"),
        ("2026-07-01 12:00 IST", "", "Asia/Kolkata", "2026-07-01T06:30:00Z"),
        ("2026-07-01 12:00 IST", "", "Europe/Dublin", "2026-07-01T11:00:00Z"),
        ("2026-07-01 12:00 CST", "", "America/Chicago", "2026-07-01T18:00:00Z"),
        ("2026-07-01 12:00 PST", "", "Asia/Manila", "2026-07-01T04:00:00Z"),
        ("2026-07-01 12:00 BST", "", "Europe/Oslo", None),
        ("1.7.2026 12:00 PST", "%d.%m.%Y %H:%M %Z", "", "2026-07-01T20:00:00Z"),
        ("1.7.2026 12:00 BST", "%d.%m.%Y %H:%M %Z", "", None),
        ("Jul 1 12:00 BST 2026", "%b %d %H:%M %Z %Y", "Europe/London", "2026-07-01T11:00:00Z"),
        ("1.7.2026 12:00 Asia/Tokyo", "%d.%m.%Y %H:%M %Z", "", "2026-07-01T03:00:00Z"),
        ("1.7.2026 12 +0100 BST", "%d.%m.%Y %H %z %Z", "", "2026-07-01T11:00:00Z"),
        ("1.7.2026 12 +0100", "%d.%m.%Y %H %z", "Asia/Tokyo", "2026-07-01T11:00:00Z"),
        ("1.7.2026 12Z", "%d.%m.%Y %HZ", "Asia/Tokyo", "2026-07-01T12:00:00Z"),
        ("Mar 1 08:10:00", "%b %d %H:%M:%S", "", None),
        (202603010810, "%Y%m%d%H%M", "Europe/Oslo", "2026-03-01T07:10:00Z"),
        (20260301081000123, "%Y%m%d%H%M%S%g", "", "2026-03-01T08:10:00.123Z"),
        (2026030108, "epoch-s", "Europe/Oslo", "2034-03-15T10:08:28Z"),
        ("1772352600999999999", "epoch-ns", "", "2026-03-01T08:10:00.999999Z"),
        ("-1.5", "epoch-s", "", "1969-12-31T23:59:58.5Z"),
        ("46082.5", "spreadsheet", "Europe/Oslo", "2026-03-01T11:00:00Z"),
    ],
)
def test_a_declaration_settles_a_time(value, time_format, zone, expected):
    assert texts_of(read_times(pa.array([value]), "time", time_format, zone)) == [expected]


def test_a_misfit_of_a_declared_format_names_its_abbreviation():
    declared = Declared(formats={"ts": "%d.%m.%Y %H:%M %Z"})
    assert "BST may be" in refusal("ts", "1.7.2026 12:00 BST", declared)


def test_a_date_is_the_one_that_is_written():
    texts = pa.array(["2026-03-01T00:30+01:00", "2026-03-01", "1772321400"])
    assert (
        read_times(texts, "date", zone="Europe/Oslo").cast(pa.string()).to_pylist()
        == ["2026-03-01"] * 3
    )
    assert computed("'2026-03-01T00:30+01:00'::date") == "2026-03-01"


@pytest.mark.parametrize(
    "text",
    [
        "timestamp '2026-07-01 12:00:00' at time zone 'Europe/Oslo'",
        "timestamptz '2026-07-01 12:00:00Z' at time zone 'Europe/Oslo'",
        "timezone('Europe/Oslo', '2100-07-01 12:00:00'::timestamp + interval 1 hour)",
        "'2026-10-25 02:30:00'::timestamp at time zone 'Europe/Oslo' at time zone 'Asia/Tokyo'",
        "date_trunc('day', '2026-07-01 23:00:00Z'::timestamptz at time zone 'Europe/Oslo') at time zone 'Europe/Oslo'",
        "'2026-07-01 12:00:00+05'::timestamp without time zone at time zone 'Europe/Oslo'",
        "'2026-07-01 12:00:00+05'::timestamp with time zone at time zone 'Europe/Oslo'",
        "date '2026-07-01' at time zone 'Europe/Oslo'",
        "strptime('1.7.2026', '%d.%m.%Y') at time zone 'Europe/Oslo'",
    ],
)
def test_at_time_zone_means_what_it_does_in_duckdb(text):
    with duckdb.connect() as db:
        db.execute("SET TimeZone = 'UTC'")
        assert computed(f"epoch_us({text})") == db.sql(f"SELECT epoch_us({text})").fetchall()[0][0]


def test_expressions_use_the_reader():
    assert computed("t::timestamp", t="01/Jul/2026:12:00:00 +0200") == "2026-07-01T10:00:00Z"
    assert computed("hour(t)", t="2026-07-01 12:00:00 PST") == 20
    assert computed("try_cast(t as timestamp)", t="2026-07-01 12:00:00 BST") is None
    pattern = "'%d.%m.%Y %H %Z'"
    assert computed(f"strptime(t, {pattern})", t="1.7.2026 12 PST") == "2026-07-01T20:00:00Z"
    assert computed(f"try_strptime(t, {pattern})", t="1.7.2026 12 BST") is None
    with pytest.raises(Exception, match="BST may be"):
        computed("t + interval 1 hour", t="2026-07-01 12:00:00 BST")
    with pytest.raises(InvalidError, match="BST may be"):
        Expression("ts at time zone 'BST'")


def test_a_stream_zone_reaches_bare_times_at_any_depth_and_nothing_else():
    bare, utc = "2026-07-01 12:00:00", "2026-07-01T11:00:00Z"
    kept = ["2026-07-01", "2026-07-01T12:00+02:00", f"at {bare}", "20260701120000", "12:00", None]
    naive = datetime(2026, 7, 1, 12, tzinfo=ZoneInfo("Europe/London"))
    escaped = r'{"2026-07-01 12:00":["%s",1.10,"\"2026-07-01 12:00"]}'
    row = {
        "texts": [[bare, "2026-01-01 12:00:00,123456789", f"{bare} BST", *kept]],
        "deep": [{"list": [{"at": bare}, None], "n": 1}],
        "naive": [[naive.replace(tzinfo=None)]],
        "json": tables.as_json(pa.array([escaped % bare])),
        "label": [bare],
    }
    table = pa.concat_tables([pa.table(row)] * 2).combine_chunks().slice(1)
    declared = Declared(types={"label": "string"}, timezone="Europe/London")
    assert with_zone(table, declared).to_pylist() == [
        {
            "texts": [utc, "2026-01-01T12:00:00.123456789Z", utc, *kept],
            "deep": {"list": [{"at": utc}, None], "n": 1},
            "naive": [naive],
            "json": escaped % utc,
            "label": bare,
        }
    ]
