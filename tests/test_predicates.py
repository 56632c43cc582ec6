"""Conditions that Arrow computes give what DuckDB gives, and shared results belong to their columns."""

import itertools
import math

import pyarrow as pa
import pytest

from headrace_dscl.expressions import Expression
from headrace_engine.rows import predicates, projection, tables
from headrace_engine.rows.sharing import shared
from headrace_engine.stages import Fragment

ROWS = tables.stamped(
    pa.table(
        {
            "i": [0, 7, -7, 2**53 + 1, -(2**63), 2**63 - 1, None, 8],
            "d": [-0.0, 7.0, -7.5, 2.0**53, math.nan, math.inf, None, 0.1],
            "s": ["", "7", "a", "A", "é", "a\0", None, "2026-03-01T08:00Z"],
            "b": [True, False, None, True, False, None, True, False],
            "n": pa.nulls(8),
        }
    ),
    0,
)
VARIABLES = {"seven": 7, "word": "a", "none": None, "items": [7]}
CONSTANTS = (
    *("0", "7", "-7", "7.0", "-7.5", "0.1", "9007199254740993", "true", "null"),
    *("''", "'7'", "'a'", "'2026-03-01T09:00+01:00'", "$seven", "$word", "$none", "$items"),
)


def kernel(text):
    return predicates.kernel_for(Expression(text).tree, ROWS.schema, VARIABLES)


def assert_as_in_duckdb(texts):
    fragment = Fragment(columns={text: Expression(text) for text in texts}, keep=tuple(texts))
    expected = projection.apply([fragment], ROWS, VARIABLES).rows
    for text in texts:
        assert kernel(text)(ROWS).to_pylist() == expected[text].to_pylist(), text


@pytest.mark.parametrize("name", "idsbn")
def test_a_comparison_means_the_same_in_arrow(name):
    pairs = itertools.product(["=", "<>", "<", "<=", ">", ">="], CONSTANTS)
    simple = [text for op, value in pairs if kernel(text := f"{name} {op} {value}")]
    assert len(simple) >= 6
    assert_as_in_duckdb(simple)


def test_connectives_treat_null_as_sql_does():
    assert_as_in_duckdb(
        [
            *("b and d > 0", "b or d > 0", "not b", "not (n > 1 or i = 7)", "n = 1 and b"),
            *("i is null", "d is not null", "n is null", "d between 0 and 7"),
            *("s in ('a', '7')", "i not in (7, 8)"),
        ]
    )


@pytest.mark.parametrize("text", ["s > 7", "i = '7'", "I = 7", "i", "i in (7, null)", "x > 1"])
def test_what_needs_a_cast_or_a_search_is_left_to_duckdb(text):
    assert kernel(text) is None


def test_a_result_is_shared_only_between_the_same_rows_of_the_same_buffers():
    calls = []

    @shared
    def listed(values):
        calls.append(len(values))
        return values.to_pylist()

    table = pa.table({"s": ["a", "b", "", None]})
    assert listed(table.slice(0, 2)["s"]) == listed(table.slice(0, 2)["s"]) == ["a", "b"]
    assert calls == [2]
    assert listed(table.slice(2, 2)["s"]) == ["", None]
    for number in range(1000):  # Freed buffers would come back at the same addresses.
        assert listed(pa.array([number])) == [number]
