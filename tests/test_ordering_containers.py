"""Lists and objects have one order, whichever values share their batch."""

import json

import pytest

from headrace_dscl.expressions import Expression
from headrace_engine.rows import jsonrows, projection, tables
from headrace_engine.rows.duck import SqlError
from headrace_engine.stages import Fragment
from support.aggregating import in_every_way

EXTREMES = {"lo": "min(v)", "hi": "max(v)", "at_lo": "arg_min(n, v)", "at_hi": "arg_max(n, v)"}


@pytest.mark.parametrize(
    ("values", "least", "greatest"),
    [
        ([[9], [10], "N/A"], 2, 1),
        ([[10], [9], ["a"]], 1, 2),
        ([{"b": 1, "a": 10}, {"a": 9, "b": 2}], 1, 0),
    ],
)
def test_a_window_finds_the_extremes_by_value(values, least, greatest):
    expected = {"lo": values[least], "hi": values[greatest], "at_lo": least, "at_hi": greatest}
    assert in_every_way(values, **EXTREMES) == [expected]


def test_a_window_sorts_lists_by_their_items():
    values = [[10], ["z"], [9, 1], [None], [9], ["a!"], ["a\n"]]
    (row,) = in_every_way(values, order="list(n order by v)", top="max(v, 1)", low="min(v)")
    assert row == {"order": [4, 2, 0, 6, 5, 1, 3], "top": [[None]], "low": [9]}


def evaluated(text, pairs):
    rows = tables.table_of([{"x": x, "y": y} for x, y in pairs], 0)
    result = projection.apply([Fragment(columns={"r": Expression(text)}, keep=("r",))], rows, {})
    return [json.loads(line)["r"] for line in jsonrows.padded_lines(result.rows).splitlines()]


@pytest.mark.parametrize(
    "pairs",
    [
        [([9], [10]), ([9], ["a"]), ([9, "a"], [10, "a"])],
        [([[9]], [[10]]), ([["a"]], [["b"]])],
        [({"b": 2, "a": 9}, {"b": 1, "a": 10}), ({"a": 9, "b": 2}, {"a": 10, "b": 1})],
        [({"a": 9}, {"a": 10}), ({"A": 1, "a": 2}, {"A": 2, "a": 1})],
    ],
)
def test_an_expression_orders_as_it_does_for_the_event_alone(pairs):
    """In each pair the first is the lesser."""
    for batch in pairs, pairs[:1]:
        assert evaluated("x < y", batch) == [True] * len(batch)
        assert evaluated("greatest(x, y)", batch) == [y for _, y in batch]
        lists = [([y, x], None) for x, y in batch]
        assert evaluated("list_sort(x)", lists) == [[x, y] for x, y in batch]
        assert evaluated("list_max(x)", lists) == [y for _, y in batch]


def test_a_list_has_no_order_beside_text():
    with pytest.raises(SqlError, match="no order beside another kind of value"):
        evaluated("x < y", [([9], [10]), ("n/a", [10])])


def test_a_list_of_mixed_items_is_ordered_as_in_a_query():
    lists = [([10, "n/a", 9], None), ([[10], 2, [9]], None)]
    assert evaluated("list_sort(x)", lists) == [[9, 10, "n/a"], [2, [9], [10]]]
    assert evaluated("list_max(x)", lists) == [10, 2]
