"""A window's sums, means and variances are the exact values, rounded once."""

import json
import math
import random
import statistics
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from fractions import Fraction

import pyarrow as pa
import pytest

from headrace_engine.rows import duck, jsonrows
from support.aggregating import ROWS_KEPT, WIDE, aggregate, in_batches, in_every_way

SPREADS = {"var": "var_samp(v)", "pop": "var_pop(v)", "dev": "stddev(v)"}


@pytest.mark.parametrize(
    ("offset", "exponents"),
    [(0, (0, 2)), (1e9, (-3, 0)), (0, (-30, -12)), (0, (17, 25)), (0, (-320, 150))],
)
def test_totals_of_doubles_are_rounded_once_at_any_scale(offset, exponents):
    generator = random.Random(exponents[0])
    values = [
        offset + generator.uniform(-1, 2) * 10 ** generator.uniform(*exponents) for _ in range(120)
    ]
    expected = [
        {
            "total": math.fsum(own),
            "mean": math.fsum(own) / len(own),
            "var": statistics.variance(own),
            "pop": statistics.pvariance(own),
            "dev": statistics.stdev(own),
        }
        for own in (values[start::10] for start in range(10))
    ]
    for size, compact, more in (120, False, {}), (47, True, {}), (47, False, ROWS_KEPT):
        batches = in_batches(values, size, "0123456789")
        rows = aggregate(batches, compact, total="sum(v)", mean="avg(v)", **SPREADS, **more)
        assert [{name: row[name] for name in expected[0]} for row in rows] == expected


@pytest.mark.parametrize(
    ("call", "values", "expected"),
    [
        ("sum(v)", [1e300, 1e-300, 1e40, -1e300, -1e40], 1e-300),
        ("sum(v)", [1.7e308, 1.7e308, -1.7e308], 1.7e308),
        ("avg(v)", [1.7e308, 1.7e308], 1.7e308),
        ("sum(v)", [2.0**52, 0.5, 2.0**-60], 2**52 + 1),
        ("sum(distinct v)", [WIDE, 0.5, WIDE, "0.5", 1.5, 2], WIDE + 4),
        ("stddev_pop(v)", [1e300, -1e300], 1e300),
        ("stddev_pop(v)", [5e-324, -5e-324, None], 5e-324),
        ("var_samp(v)", [0.1, 0.1, 0.1], 0),
        ("var_samp(v)", [7, None], None),
        ("var_samp(v)", [2**63 - 1, None, 2**63 - 2, 2**63 - 3], 1),
        ("var_pop(v)", [-(10**27) - 1, -(10**27) - 3], 1),
        ("var_pop(v)", [WIDE, 0.5, -3], float(statistics.pvariance([WIDE, Fraction(1, 2), -3]))),
        ("var_samp(v::decimal)", [1000000.01, 1000000.02, None, 1000000.03], 0.0001),
        ("stddev_pop(v::decimal)", ["-99999999999999999999.1", "-99999999999999999999.3"], 0.1),
        ("sum(v)", [10**20 + 1, -(10**20)], 1),
        ("sum(v)", [10**27 + 1, 10**27, 0.5, 0.5], 2 * 10**27 + 2),
        ("var_pop(v)", [None, None], None),
        ("var_pop(v) filter (where n > 0)", [100, 1, "3", 2.0, 2], 0.5),
        ("var_pop(distinct v)", [1, 3, 1, 3.0, 1], 1),
    ],
)
def test_edge_cases_have_one_answer(call, values, expected):
    assert in_every_way(values, value=call) == [{"value": expected}]


def test_an_unusual_window_leaves_the_others_as_they_are():
    values = [0.1, 1e300, None, WIDE, 0.2, 1e300, None, 2]
    rows = aggregate(in_batches(values, 8, "abcd"), total="sum(v)")
    assert [row["total"] for row in rows] == [0.1 + 0.2, 2e300, None, WIDE + 2]


def typed(values, key="a"):
    return pa.table({"k": [key] * len(values), "v": values, "n": range(len(values))})


def test_an_infinity_stays_in_its_own_window():
    batches = [typed([math.inf, 1.5]), typed([1.5, 2.5], "b")]
    rows = aggregate(batches, True, total="sum(v)", pop="var_pop(v)")
    assert rows[1] == {"total": 4, "pop": 0.25}
    assert not any(isinstance(value, float) and math.isfinite(value) for value in rows[0].values())


def test_a_decimal_adds_up_with_other_numbers():
    batches = [typed([Decimal("0.10")]), typed([WIDE]), typed([0.5], "b")]
    rows = aggregate(batches, number=Decimal, total="sum(v)", mean="avg(v)")
    assert rows == [
        {"total": WIDE + Decimal("0.1"), "mean": (WIDE + Decimal("0.1")) / 2},
        {"total": Decimal("0.5"), "mean": Decimal("0.5")},
    ]


@pytest.mark.parametrize("compact", [False, True])
def test_a_variance_goes_on_from_partials_of_format_1(compact):
    partials = {"n0": [3, 0], "s0": [3e9 + 6, None], "m0": [2.0, None]}
    panes = pa.table({"w": [0, 0], "key": ["a", "a"], "k0": ["a", "a"], "n": [3, 1]} | partials)
    found = aggregate(in_batches([1e9 + 4, 1e9 + 5], 1), compact, stored=[panes], var="variance(v)")
    assert found == [{"var": Fraction(5, 2)}]


START = datetime(2026, 3, 1, 8, tzinfo=UTC)


@pytest.mark.parametrize(
    "values",
    [
        [START, START + timedelta(days=3), START + timedelta(microseconds=2), None],
        [date(2026, 3, 1), date(2026, 3, 2)],
        [time(8), time(9, 30)],
        [pa.MonthDayNano([0, 3, 0]), pa.MonthDayNano([0, 0, 4 * 10**9])],
    ],
)
@pytest.mark.parametrize("more", [{}, ROWS_KEPT])
def test_the_mean_of_times_is_that_of_a_query(values, more):
    whole = typed(values)
    expected = jsonrows.padded_lines(duck.query("SELECT avg(v) AS mean FROM t", {"v": whole["v"]}))
    (row,) = aggregate([whole[:1], whole[1:]], True, mean="avg(v)", **more)
    assert {"mean": row["mean"]} == json.loads(expected)


def test_one_key_may_have_times_and_another_numbers():
    rows = aggregate([typed([START]), typed([1, 2], "b")], mean="avg(v)")
    assert rows == [{"mean": "2026-03-01T08:00:00Z"}, {"mean": 1.5}]
