"""A member that events spell in two letter cases is read the same in any batch."""

import pytest

from headrace_dscl.expressions import Expression, paths
from headrace_engine.rows import jsonrows, projection, tables
from headrace_engine.stages import Fragment

BATCHES = [
    [{"Temp": 1}, {"unit": "C"}],
    [{"temp": 2}, {"unit": "F"}],
    [{"temp": None, "Temp": 3}],
    [{"Temp": 5, "temp": 4}],
    [{"Temp": 7, "TEMP": 6}, {"TEMP": None, "Temp": 8}],
]
EXPECTED = [1, None, 2, None, 3, 4, 6, 8]


def computed(text, table):
    fragment = Fragment(columns={"v": Expression(text)})
    return [
        row["v"] for row in jsonrows.padded_records(projection.apply([fragment], table, {}).rows)
    ]


@pytest.mark.parametrize("text", ["o.temp", "o['temp']", "o.temp + 0", "o['te' || k]"])
def test_a_member_is_the_first_spelling_that_is_not_null(text):
    parts = [tables.table_of([{"o": o, "k": "mp"} for o in batch], 0) for batch in BATCHES]
    assert [value for part in parts for value in computed(text, part)] == EXPECTED
    assert computed(text, tables.concat_unmarked(parts)) == EXPECTED
    padded = tables.table_of([{"o": {"temp": None}, "k": "mp"}, {"o": {"temp": 0}}], 0)
    mixed = tables.concat_unmarked([padded[:1], parts[0], tables.table_of([{"o": "text"}], 0)])
    assert computed(text, mixed) == [None, 1, None, None]


def test_a_single_row_is_read_by_the_same_rule():
    objects = [o for batch in BATCHES for o in batch]
    assert [paths.value_at({"o": o}, "o.temp") for o in objects] == EXPECTED
