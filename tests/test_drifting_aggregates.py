"""A window's aggregates depend neither on batch boundaries nor on the types that batches have."""

import math
import random
from decimal import Decimal

import pyarrow as pa
import pytest

from headrace_engine.rows import tables
from support.aggregating import ROWS_KEPT, WIDE, aggregate, in_batches, in_every_way
from support.world import World, document

EXTREMES = {"lo": "min(v)", "hi": "max(v)", "at_lo": "arg_min(n, v)", "at_hi": "arg_max(n, v)"}


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([9, 10, 9.5, None], [9, 10, 0, 1]),
        ([9, 10, "200", 30.5], [9, "200", 0, 2]),
        (["200", "30", 1000, "999"], ["30", 1000, 1, 2]),
        ([10, "n/a", 9, "007"], ["007", 10, 3, 0]),
        ([WIDE - 1, 0.5, WIDE, WIDE - 1], [0.5, WIDE, 1, 2]),
        (["pear", "apple", None], ["apple", "pear", 1, 0]),
    ],
)
def test_numbers_are_ordered_by_value_and_text_hides_no_extreme(values, expected):
    assert in_every_way(values, **EXTREMES) == [dict(zip(EXTREMES, expected, strict=True))]


def test_calls_that_keep_rows_keep_each_value_as_it_came():
    expected = {
        "list(v)": [10, 9.5, "n/a", "10", WIDE, 9, 10],
        "list(v order by v)": [9, 9.5, 10, "10", 10, WIDE, "n/a"],
        "list(distinct v order by v desc)": ["n/a", WIDE, 10, 9.5, 9],
        "list(distinct v) filter (where n > 2)": ["10", WIDE, 9],
        "count(distinct v)": 5,
        "first(v)": 10,
        "arg_max(v, n % 5)": WIDE,
        "mode(v)": 10,
        "min(v, 2)": [9, 9.5],
        "quantile_disc(v, 0.2)": 9.5,
        "quantile_disc(v, [0, 1])": [9, "n/a"],
        "string_agg(v, ' ')": f"10 9.5 n/a 10 {WIDE} 9 10",
    }
    calls = {f"c{index}": text for index, text in enumerate(expected)}
    (row,) = in_every_way(expected["list(v)"], **calls)
    assert dict(zip(expected, row.values(), strict=True)) == expected


def test_another_key_s_values_do_not_change_a_window():
    calls = {"all": "list(v)", "text": "string_agg(v, ' ')", "kinds": "count(distinct v)"}
    for others in [0.5, 1.5], ["x", "y"]:
        mine, _ = in_every_way([9, others[0], 10, others[1]], keys="ab", **calls)
        assert mine == {"all": [9, 10], "text": "9 10", "kinds": 2}


@pytest.mark.parametrize(
    ("values", "total"),
    [
        ([1, 2.5, "200", None], 203.5),
        ([WIDE, 2.0, "2"], WIDE + 4),
        ([str(WIDE), 0.5, 2, -0.5], WIDE + 2),
        ([2**63 - 1, 2**63 - 1, 1.0], 2**64 - 1),
        ([1e300, 1e300], 2e300),
        ([1e16, 0.1, -1e16], 0.1),
        ([3e-30], 3e-30),
        ([True, 2, False], 3),
        ([2**64 + 1, WIDE, 0.5, -0.5], 2**64 + 1 + WIDE),
        ([None, None], None),
    ],
)
def test_a_sum_is_exact(values, total):
    assert in_every_way(values, total="sum(v)") == [{"total": total}]


def test_a_variance_takes_large_integers_beside_fractions():
    (row,) = aggregate(in_batches([WIDE, "0.5"], 2), spread="stddev_pop(v)")
    assert row["spread"] == pytest.approx(WIDE / 2)


@pytest.mark.parametrize("scale", [1e-7, 1, 1e9])
def test_a_sum_of_doubles_is_rounded_once(scale):
    generator = random.Random(scale)
    values = [generator.uniform(-1, 2) * scale for _ in range(300)]
    sums = [math.fsum(values[start::10]) for start in range(10)]
    for size in 300, 37:
        rows = aggregate(in_batches(values, size, "0123456789"), s="sum(v)", mean="avg(v)")
        assert rows == [{"s": total, "mean": total / 30} for total in sums]


@pytest.mark.parametrize("more", [{}, ROWS_KEPT])
def test_sums_and_means_of_decimals_are_exact(more):
    def batch(kind, *texts):
        values = pa.array(map(Decimal, texts), kind)
        return pa.table({"k": ["a"] * len(values), "v": values, "n": range(len(values))})

    batches = [
        batch(pa.decimal128(20, 2), "0.10", "12345678901234567.10"),
        batch(tables.DECIMAL, "0.1"),
    ]
    (row,) = aggregate(batches, number=Decimal, total="sum(v)", mean="avg(v)", **more)
    assert row["total"] == Decimal("12345678901234567.3")
    assert row["mean"] == Decimal("4115226300411522.433333333333333333")


@pytest.mark.parametrize("compact", [False, True])
@pytest.mark.parametrize(("partial", "total"), [(1.25, 3.75), (5, 7.5)])
def test_a_sum_goes_on_from_a_partial_of_format_1(compact, partial, total):
    pane = pa.table({"w": [0], "key": ["a"], "k0": ["a"], "n": [1], "s0": [partial]})
    found = aggregate(in_batches([2, 0.5], 1), compact, stored=[pane], total="sum(v)")
    assert found == [{"total": total}]


@pytest.mark.parametrize("spans", ['size="1h"', 'size="2h" slide="1h"', 'gap="1h"'])
def test_a_window_gives_one_answer_however_its_input_is_batched(tmp_path, set_batch_bytes, spans):
    values = [9, 10, 0.1, 0.2, "200", 0.3, 30, "7"]
    stage = f"""<window time="t" {spans} by="k"><aggregate name="hi">max(v)</aggregate>
      <aggregate name="lo">min(v)</aggregate><aggregate name="total">sum(v)</aggregate></window>"""
    for size in 50, 100_000:
        set_batch_bytes(size)
        world = World(tmp_path)
        world.feed("in", [{"t": "2026-03-01T08:00Z", "k": 7, "v": value} for value in values])
        world.run(document(f'<pipeline from="in" to="out">{stage}</pipeline>'))
        found = {(row["k"], row["lo"], row["hi"], row["total"]) for row in world.rows("out")}
        assert found == {(7, 0.1, "200", 256.6)}


def test_a_value_that_is_no_number_is_a_dead_letter_of_a_sum(world):
    world.feed("in", [{"v": value} for value in (1, {"a": 1}, [1], {}, "n/a", "2", None)])
    stage = '<window size="1h"><aggregate name="total">sum(v)</aggregate></window>'
    world.run(document(f'<pipeline from="in" to="out">{stage}</pipeline>'))
    assert [row["total"] for row in world.rows("out")] == [3]
    assert len(world.rows("dead_letters")) == 4
