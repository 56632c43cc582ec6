"""The same records give the same result in a JSON array as in JSON Lines."""

import pytest

from headrace_services.formats.records import InputError
from support.reading import read

RECORDS = [
    '{"a": NaN, "s": "],[{\\"NaN\\\\"}',
    '{"a": -Infinity, "l": [1, {"b": 2,},],}',
    '{"a": oops}',
    '"a, b"',
    "[1, NaN]",
    '{"a": 3}',
]


@pytest.mark.parametrize("form", ["[%s]", "[\n%s,\n]\n"])
def test_an_array_is_read_as_leniently_as_lines(form):
    lines = read("\n".join(RECORDS) + "\n", "in.jsonl")
    array = read(form % ",\n".join(RECORDS), "in.json")
    assert (array.rows, array.rejects) == (lines.rows, lines.rejects)
    assert [number for number, _ in array.rejects] == [3, 4, 5]


def test_one_object_is_read_as_leniently():
    assert read('{\n"a": NaN,\n"b": 1,\n}', "in.json").rows == [{"a": None, "b": 1}]


@pytest.mark.parametrize(
    "text", ['[{"a": NaN}', '[{"a": NaN}] {}', '[{"a": NaN},,{}]', '[{"a": "x\ny"}]', "[{}}", "[,]"]
)
def test_an_array_that_cannot_be_cut_is_refused(text):
    with pytest.raises(InputError, match="not one JSON value"):
        read(text, "in.json")
