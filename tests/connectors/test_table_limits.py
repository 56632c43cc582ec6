"""A lookup table is read in parts, and has limits on its rows and its memory."""

import os
import sqlite3
from contextlib import closing

import pytest

from headrace.config import Config, TableConfig
from headrace_broker.memory.limit import available_bytes
from headrace_engine.workflow.lookup_tables import TableError
from headrace_services.connectors import database_table, table_parts
from headrace_services.stages.matching import table_index
from support.world import document

LOOKUP = document('<pipeline from="in" to="out"><lookup from="t" on="k" as="found"/></pipeline>')


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr(database_table, "FIRST_FETCH_ROWS", 2)
    monkeypatch.setattr(table_index, "SLICE_ROWS", 2)


def table_of(folder, name, rows, declared_type=""):
    """Write pairs of `k` and `v` to a SQLite or CSV file, and return a configuration with that table."""
    path = folder / name
    if name.endswith(".csv"):
        path.write_text("k,v\n" + "".join(f"{k},{v}\n" for k, v in rows))
        os.utime(path, (0, 0))
    else:
        with closing(sqlite3.connect(path)) as db, db:
            db.execute(f"CREATE TABLE t (k, v {declared_type})")
            db.executemany("INSERT INTO t VALUES (?, ?)", rows)
    return Config(tables={"t": TableConfig(str(path))})


def test_a_database_table_may_have_so_many_rows_and_no_more(tmp_path, monkeypatch):
    monkeypatch.setattr(database_table, "ROWS_MAX", 10)
    rows = [(k, k) for k in range(11)]
    assert len(table_of(tmp_path, "a.db", rows[:10]).opened_tables(["t"])["t"](None)) == 10
    with pytest.raises(TableError, match="over 10 rows") as refusal:
        table_of(tmp_path, "b.db", rows).opened_tables(["t"])["t"](None)
    assert refusal.value.fault.kind == "error"


@pytest.mark.parametrize("name", ["t.db", "t.csv"])
@pytest.mark.parametrize(("count", "state"), [(90, "finished"), (110, "failed")])
def test_a_table_may_take_a_share_of_the_budget(world, monkeypatch, name, count, state):
    monkeypatch.setattr(table_parts, "TABLE_SHARE", 100 * 24 / available_bytes())
    config = table_of(world.folder, name, [(k, k) for k in range(count)])
    world.feed("in", [{"k": 7}])
    run = world.run(LOOKUP, config=config)
    assert run["state"] == state
    if state == "failed":
        assert "a quarter of --memory" in run["error"]["message"]


def test_a_lookup_finds_the_last_row_of_a_key_in_any_part(world):
    config = table_of(world.folder, "t.db", [(1, "a"), (2, "b"), (None, "c"), (1, "d"), (1, 5)])
    world.feed("in", [{"k": 1}, {"k": 2}, {"k": None}, {"k": 3}])
    world.run(LOOKUP, config=config)
    assert [row["found"] and row["found"]["v"] for row in world.rows("out")] == [5, "b", None, None]


def test_a_value_in_a_later_part_decides_the_type_of_its_whole_column(tmp_path):
    config = table_of(tmp_path, "t.db", [(0, 0), (1, 1), (2, 1), (3, 2)], "BOOLEAN")
    values = config.opened_tables(["t"])["t"](None)["v"]
    assert (str(values.type), values.to_pylist()) == ("int64", [0, 1, 1, 2])


def test_a_file_that_is_written_again_unchanged_gives_the_same_table(tmp_path):
    read = table_of(tmp_path, "t.csv", [(1, 2)]).opened_tables(["t"])["t"]
    rows = read(None)
    os.utime(tmp_path / "t.csv", (5, 5))
    assert read(None) is rows
