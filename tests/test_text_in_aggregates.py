"""All aggregates take the same values for numbers."""

import pytest

from support.aggregating import in_every_way


@pytest.mark.parametrize(
    ("other", "number"),
    [("200", 200), ("007", 7), ("1_000", 1000), (" +7. ", 7), (".5", 0.5), (True, 1)],
)
def test_what_a_sum_takes_for_a_number_is_ordered_as_that_number(other, number):
    calls = {"total": "sum(v)", "hi": "max(v)", "at_hi": "arg_max(n, v)"}
    assert in_every_way([0, other], **calls) == [{"total": number, "hi": other, "at_hi": 1}]


def test_codes_with_leading_zeros_are_ordered_with_those_without():
    found = in_every_way(["100", "007", "099"], lo="min(v)", all="list(v order by v)")
    assert found == [{"lo": "007", "all": ["007", "099", "100"]}]


def test_words_are_no_numbers():
    assert in_every_way([2, "true", "Nan", "inf"], lo="min(v)", hi="max(v)") == [{"lo": 2, "hi": 2}]
