"""Columns hold JSON only at the leaves that need it, and no value changes when they are joined."""

import json
import random
from decimal import Decimal

import pyarrow as pa
import pytest

from headrace_engine.rows import decimals, duck, jsonrows, tables

LEAVES = [None, 7, 2**53 + 1, 2**64, 0.5, -1e300, "7", "", True, {}, []]


def random_value(rng, depth=0):
    roll = rng.random() + depth * 0.3
    if roll < 0.5:
        return {name: random_value(rng, depth + 1) for name in rng.sample("abcB", 2)}
    if roll < 0.7:
        return [random_value(rng, depth + 1) for _ in range(rng.randrange(3))]
    return rng.choice(LEAVES)


def without_nulls(value):
    if isinstance(value, dict):
        return {name: without_nulls(v) for name, v in value.items() if v is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


def written(table):
    return without_nulls(json.loads(jsonrows.padded_array(table), parse_float=Decimal))


def test_only_the_leaf_that_needs_json_holds_it():
    table = tables.table_of([{"disk": {"used": 9, "labels": {}, "tags": [1, "a"]}}], 0)
    members = {"used": pa.int64(), "labels": tables.JSON, "tags": pa.list_(tables.JSON)}
    assert table["disk"].type == pa.struct(members)
    assert tables.unpack(tables.pack(table)) == table
    assert duck.query("SELECT c FROM t", {"c": table["disk"]})["c"] == table["disk"]


@pytest.mark.parametrize("seed", range(60))
def test_values_survive_however_their_tables_are_joined(seed):
    rng = random.Random(seed)
    kinds = [random_value(rng) for _ in range(3)]
    events = [{rng.choice("vvvw"): rng.choice(kinds)} for _ in range(8)]
    expected = without_nulls(json.loads(json.dumps(events), parse_float=Decimal))
    parts = [tables.table_of([event], 0) for event in events]
    cut = rng.randrange(1, 8)
    halves = [tables.concat_unmarked(parts[:cut]), tables.concat_unmarked(parts[cut:])]
    for whole in (
        tables.table_of(events, 0),
        tables.concat_unmarked(parts),
        tables.concat_unmarked(halves),
    ):
        assert written(whole) == expected
    assert written(tables.concat_unmarked([whole[1:]] * 80)) == expected[1:] * 80


@pytest.mark.parametrize(
    ("first", "second", "arrow"),
    [
        (7, 0.5, pa.float64()),
        (2**53 + 1, 0.5, tables.JSON),
        (Decimal("1.5"), Decimal("99999999999999.999"), pa.decimal128(38, 3)),
        (Decimal("1.5"), 2**62, tables.JSON),
        (Decimal("99999999999999.99"), 0.1, tables.JSON),
        (Decimal("99999999999999.99"), 1e-30, tables.JSON),
        (Decimal("99999999999999.99"), "n/a", tables.JSON),
        (Decimal("0.00"), Decimal("1e-30"), pa.decimal128(38, 30)),
        (Decimal("99999999999999.99"), Decimal("1e-30"), tables.JSON),
    ],
)
def test_numbers_of_two_types_are_joined_exactly(first, second, arrow):
    whole = tables.concat_unmarked(pa.table({"v": [{"n": [value]}]}) for value in (first, second))
    assert whole["v"].type == pa.struct({"n": pa.list_(arrow)})
    exact = [Decimal(repr(v)) if isinstance(v, float) else v for v in (first, second)]
    assert written(whole) == [{"v": {"n": [value]}} for value in exact]


def test_a_decimal_is_read_exactly_or_not_at_all():
    texts = {
        "0.10": "0.1", "99999999999999.99": "99999999999999.99", "1e3": "1000", "-.5": "-0.5",
        "1E-18": "0.000000000000000001", "0e99": "0", "1." + "0" * 50: "1", "100": "100",
        "9" * 20 + "." + "9" * 18: "9" * 20 + "." + "9" * 18,
        "1e20": None, "1e-19": None, "1" * 60: None, "0." + "1" * 60: None, "1e999999999": None,
        "9" * 20 + "." + "9" * 19: None, "": None, "NaN": None, "1,5": None, None: None,
    }  # fmt: skip
    read = decimals.decimals_of(pa.chunked_array([list(texts)]))
    assert decimals.texts_of(read).to_pylist() == list(texts.values())
