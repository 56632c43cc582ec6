"""A database's types arrive as what they are, and sinks write the same values however types vary."""

import json
import sqlite3
from contextlib import closing
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from headrace.config import Config, TableConfig
from headrace_dscl.elements.document import Stream
from headrace_engine.rows import tables
from support.brokers import Postgres
from support.formats import meaning, read_file
from support.sinks import Site
from support.world import document

MOMENT = datetime(2026, 3, 1, 8, tzinfo=UTC)
PRICE = Decimal("12345678901234567.89")
ID = "00000000-0000-0000-0000-00000000000a"
INFINITY = float("inf")
FROM_POSTGRES = {
    f"{PRICE}::numeric": PRICE,
    "1 / 3.0": Decimal("0.33333333333333333333"),
    "'NaN'::numeric": None,
    "'Infinity'::numeric": INFINITY,
    "'NaN'::float8": None,
    "'-Infinity'::real": -INFINITY,
    "0.1::real": 0.1,
    "'$1,041.75'::money": Decimal("1041.75"),
    "9007199254740993": 2**53 + 1,
    "true": True,
    "'007'::char(8)": "007",
    "'ab'::code": "ab",
    "timestamp '2026-03-01 08:00'": MOMENT,
    "timestamptz '2026-03-01 09:00+01'": MOMENT,
    "timestamptz 'infinity'": datetime.max.replace(tzinfo=UTC),
    "date '2026-03-01'": date(2026, 3, 1),
    "time '08:30'": time(8, 30),
    "time '24:00'": "24:00:00",
    "interval '1 month 2 days 3 seconds'": pa.MonthDayNano([1, 2, 3 * 10**9]),
    f"'{ID.upper()}'::uuid": ID,
    "E'{\"a\":\\n[9007199254740993, null]}'::json": {"a": [2**53 + 1, None]},
    "'7'::jsonb": 7,
    "'null'::jsonb": None,
    "'\\xff00'::bytea": b"\xff\0",
    "'sad'::mood": "sad",
    "'10.0.0.1'::inet": "10.0.0.1",
    "'{9007199254740993,NULL}'::bigint[]": [2**53 + 1, None],
    "'{{0.1},{2}}'::real[]": [[0.1], [2]],
    "'{a}'::char(3)[]": ["a"],
    "'{0.10,NaN}'::numeric[]": [Decimal("0.1"), None],
    "'{sad}'::mood[]": ["sad"],
    "ROW(1, 'a')::pair": {"n": 1, "s": "a"},
}
# Each is a batch of its own, so the column `v` is absent or has another type each time.
DRIFTING = [None, 7, 0.1 + 0.2, 2**53 + 1, "007", True, {"a": {}}, [1, "1"], 8]
POSITION = """SELECT value, key FROM entries
    WHERE owner = 'ties' AND (key LIKE '%delivered' OR key LIKE '%content')"""


@pytest.fixture(scope="module")
def postgres():
    with closing(Postgres()) as daemon:
        yield daemon


def table_rows(url, declaration=None):
    rows = Config(tables={"t": TableConfig(url=url)}).opened_tables(["t"])["t"](declaration)
    return rows.select(tables.visible(rows)).to_pylist()


def test_each_common_postgresql_type_arrives_as_what_it_is(postgres):
    postgres.query("CREATE TYPE mood AS ENUM ('sad')")
    postgres.query("CREATE TYPE pair AS (n int, s text)")
    postgres.query("CREATE DOMAIN code AS char(5)")
    columns = ", ".join(f'{sql} AS "{{{index}}}"' for index, sql in enumerate(FROM_POSTGRES))
    postgres.query(f"CREATE TABLE t AS SELECT {columns}")
    postgres.query("INSERT INTO t DEFAULT VALUES")
    values, nulls = table_rows(postgres.url)
    assert dict(zip(FROM_POSTGRES, values.values(), strict=True)) == FROM_POSTGRES
    assert {*nulls.values()} == {None}
    in_oslo = table_rows(postgres.url, Stream(name="t", timezone="Europe/Oslo"))[0]
    changed = [value for name, value in in_oslo.items() if value != values[name]]
    assert changed == [MOMENT - timedelta(hours=1)]
    postgres.query("DELETE FROM t")
    assert table_rows(postgres.url) == []


def test_sqlite_columns_have_their_declared_types_if_their_values_fit(tmp_path):
    with closing(sqlite3.connect(tmp_path / "t.db")) as db, db:
        db.execute("CREATE TABLE t (price DECIMAL(5,2), is_on BOOLEAN, doc JSON, odd BOOLEAN, any)")
        db.execute("""INSERT INTO t VALUES (0.1, 1, '{"a": 9}', 2, 9), (7, 0, NULL, 1, '9')""")
    assert table_rows(str(tmp_path / "t.db")) == [
        {"price": Decimal("0.1"), "is_on": True, "doc": {"a": 9}, "odd": 2, "any": "9"},
        {"price": 7, "is_on": False, "doc": None, "odd": 1, "any": '"9"'},
    ]


def test_the_postgresql_sink_gives_each_type_its_column(tmp_path, postgres):
    row = {
        "price": PRICE,
        "id": 2**63 - 1,
        "limit": INFINITY,
        "at": MOMENT,
        "day": date(2026, 3, 1),
        "clock": time(8, 30),
        "took": timedelta(seconds=90.5),
        "bytes": b"\xff\0",
    }
    nested = {"id": 2**53 + 1, "price": PRICE}
    site = Site(tmp_path, postgres.url, table="typed")
    later = {"at": "2026-03-01T09:00:00+01:00", "id": 7.0}
    assert site.deliver(pa.Table.from_pylist([row | {"nested": nested}]), [later]) == []
    first, second = postgres.query(f"SELECT {', '.join(map(json.dumps, row))}, nested FROM typed")
    assert [*first[:-1]] == [*row.values()]
    assert json.loads(first[-1], parse_float=Decimal) == nested
    assert (second[1], second[3]) == (7, MOMENT)


def test_postgresql_is_not_left_to_guess_a_time(tmp_path, postgres):
    postgres.query("CREATE TABLE mine (n int PRIMARY KEY, at timestamp)")
    times = ["2026-03-01T09:00:00+01:00", "01/03/2026 08:00", "infinity", None, 1772352000]
    site = Site(tmp_path, postgres.url, table="mine")
    (letter,) = site.deliver([{"n": n, "at": at} for n, at in enumerate(times)])
    assert letter["record"]["n"] == 1
    found = [text for (text,) in postgres.query("SELECT at::text FROM mine ORDER BY n")]
    assert found == ["2026-03-01 08:00:00", "infinity", None, "2026-03-01 08:00:00"]


@pytest.mark.parametrize("suffix", ["jsonl", "json", "csv", "parquet"])
def test_an_output_has_each_value_of_a_drifting_field(world, set_batch_bytes, suffix):
    set_batch_bytes(1)
    events = [{"n": n, "v": v} if v else {"n": n} for n, v in enumerate(DRIFTING)]
    world.feed("in", events)
    path = world.folder / f"copy.{suffix}"
    world.run(document('<pipeline from="in" to="out"/>'), outputs=[f"out={path}"])
    assert meaning(read_file(path)) == meaning(events)


@pytest.mark.parametrize("values", [DRIFTING, DRIFTING[4:], DRIFTING[2:4], [0.5, PRICE]])
def test_the_postgresql_sink_widens_a_column_and_changes_no_value(tmp_path, postgres, values):
    site = Site(tmp_path, postgres.url, table=tmp_path.name[-8:])
    batches = [pa.table({"n": [n], "v": tables.column_of([v])}) for n, v in enumerate(values)]
    assert site.deliver(*batches) == []
    found = postgres.query(f'SELECT to_jsonb(v) FROM "{tmp_path.name[-8:]}" ORDER BY n')
    expected = json.loads(
        json.dumps(values, default=str).replace(f'"{PRICE}"', str(PRICE)), parse_float=Decimal
    )
    assert [text and json.loads(text, parse_float=Decimal) for (text,) in found] == expected


@pytest.mark.parametrize("name", ["out.parquet", "*.parquet"])
def test_parquet_has_the_columns_so_far_in_types_that_hold_every_value(tmp_path, name):
    batches = [
        [{"id": 2**53 + 1, "x": 7, "o": {"a": 1}}],
        [{"id": 0.5, "x": 0.5, "o": {"a": "one", "b": 2}}],
        pa.table({"price": [Decimal("0.25")]}),
        [{"price": 0.1}],
    ]
    assert Site(tmp_path, f"sink/{name}").deliver(*batches) == []
    files = sorted((tmp_path / "sink").iterdir())
    assert pq.read_schema(files[-1]).names == ["id", "x", "o", "price"]
    table = tables.concat_unmarked(pq.ParquetFile(file).read() for file in files)
    assert table["id"].to_pylist() == [str(2**53 + 1), "0.5", None, None]
    assert table["x"].to_pylist() == [7, 0.5, None, None]
    assert table["o"].to_pylist()[:2] == [{"a": "1", "b": None}, {"a": '"one"', "b": 2}]
    assert table["price"].to_pylist() == [None, None, Decimal("0.25"), Decimal("0.1")]
    assert pq.read_metadata(files[-1]).num_row_groups == 1


@pytest.mark.parametrize("name", ["out.jsonl", "out.csv", "*.jsonl", "*.csv", "*.parquet"])
def test_events_that_are_batched_anew_after_a_crash_are_not_written_twice(tmp_path, name):
    """The sink has not recorded the delivery, and reads in one batch what was written one by one."""
    site = Site(tmp_path, f"sink/{name}")
    site.deliver([{"n": -1, "v": "first", "w": 1}])
    events = [{"n": n} | ({"v": v} if v else {"w": 2}) for n, v in enumerate(DRIFTING)]
    with closing(sqlite3.connect(tmp_path / "data/headrace.db")) as db:
        position = db.execute(POSITION).fetchall()
    site.deliver(*([event] for event in events))
    before = {file: file.read_bytes() for file in (tmp_path / "sink").iterdir()}
    with closing(sqlite3.connect(tmp_path / "data/headrace.db")) as db, db:
        db.executemany("UPDATE entries SET value = ? WHERE owner = 'ties' AND key = ?", position)
    assert site.deliver() == []
    assert {file: file.read_bytes() for file in (tmp_path / "sink").iterdir()} == before
    assert site.incidents == []
