"""Digits that can be read in two ways: an id or a number, and epoch seconds or a date."""

from datetime import datetime
from types import SimpleNamespace

import pyarrow as pa
import pytest

from headrace_dscl.expressions import Expression
from headrace_dscl.times import numbers
from headrace_engine.rows import projection, tables
from headrace_engine.stages import Fragment
from headrace_services.formats.times import read_times
from headrace_services.stages.keys import inputs_of


def table(name, values, arrived="2026-03-01T00:00Z"):
    arrived_us = int(datetime.fromisoformat(arrived).timestamp()) * 10**6
    arrivals = pa.array([arrived_us] * len(values))
    return pa.table({name: tables.column_of(values), tables.ARRIVED: arrivals})


@pytest.mark.parametrize(
    ("test", "expected"),
    [
        ("k = '007'", ["007"]),
        ("$id = k", ["007"]),
        ("k <> '007'", [7, 7.5, "7"]),
        ("k is distinct from '007'", [7, 7.5, "7", None]),
        ("k in ('007', '7.50')", [7.5, "007"]),
        ("case k when '007' then true end", ["007"]),
        ("k = '7'", [7, "7"]),
        ("k = 7", [7, "007", "7"]),
        ("k + 0 = '007'", [7, "007", "7"]),
        ("k::double > '007'", [7.5]),
    ],
)
def test_a_code_equals_only_text_unless_a_number_is_asked_for(test, expected):
    values = [7, 7.5, "007", "7", None]
    fragment = Fragment(columns={"holds": Expression(test)})

    def holds(batch):
        return (
            projection.apply([fragment], table("k", batch), {"id": "007"}).rows["holds"].to_pylist()
        )

    together = holds(values)
    assert [value for value, is_true in zip(values, together, strict=True) if is_true] == expected
    assert [holds([value])[0] for value in values] == together


def test_a_code_is_no_number_in_control_flow():
    found = projection.evaluate(Expression("[n = '007', n = '7', n < '010']"), {"n": 7})
    assert found == [False, True, True]


def event_times(values, arrived, path="t"):
    rows, reasons = projection.apply_where_possible(
        inputs_of([], path), table("t", values, arrived), {}
    )
    return [us // 10**6 for us in rows["t"].cast(pa.int64()).to_pylist()], list(reasons)


@pytest.mark.parametrize("spell", [int, float, str, lambda n: n if n % 2 else str(n)])
def test_a_live_sensor_loses_no_epoch_seconds_that_spell_a_date(spell):
    seconds = list(range(2026030100, 2026030130))  # 15 March 2034
    values = [spell(second) for second in seconds]
    arrived = "2034-03-15T10:09Z"
    assert event_times(values, arrived) == (seconds, [])
    assert event_times([{"at": value} for value in values], arrived, "t.at") == (seconds, [])
    assert event_times([202603010810, values[8], "soon"], arrived) == ([seconds[8]], [0, 2])


@pytest.mark.parametrize(
    ("digits", "arrived"),
    [
        (2026030108, "2034-03-14T10:09Z"),
        (2026030108, "2040-01-01T00:00Z"),
        (2034061608, "2034-06-16T08:30Z"),  # Both readings are of that day.
    ],
)
def test_seconds_whose_time_has_come_are_read(digits, arrived):
    assert event_times([digits], arrived) == ([digits], [])


def test_a_cast_and_a_declared_field_read_seconds_whose_time_has_come(monkeypatch):
    seconds = list(range(2026030100, 2026030130))
    assert read_times(pa.array(seconds), "time").null_count == 25  # The hours 0 to 24.
    monkeypatch.setattr(numbers, "time", SimpleNamespace(time=lambda: seconds[0]))
    assert read_times(pa.array(seconds), "time").cast(pa.int64())[8].as_py() == seconds[8] * 10**6
    fragment = Fragment(columns={"s": Expression("epoch(t::timestamp)")})
    assert projection.apply([fragment], table("t", seconds), {}).rows["s"].to_pylist() == seconds


@pytest.mark.parametrize(
    ("digits", "arrived"),
    [
        (2026030108, "2026-03-01T08:00Z"),
        (2026030108, "2034-03-14T10:08Z"),  # The seconds are just over a day ahead.
    ],
)
def test_digits_that_their_arrival_does_not_settle_are_refused(digits, arrived):
    assert event_times([digits], arrived) == ([], [0])
