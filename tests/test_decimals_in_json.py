"""A decimal stays a decimal in the JSON that an expression makes."""

from decimal import Decimal

import pyarrow as pa
import pytest

from headrace_dscl.expressions import Expression
from headrace_engine.rows import jsonrows, projection
from headrace_engine.stages import Fragment

LONG = Decimal("12345678901234567.891")


def computed(*texts):
    """Compute each expression in a stage of its own, as `r`, for a decimal `p` and for a null."""
    stages = [Fragment(columns={"r": Expression(text)}) for text in texts]
    rows = projection.apply(stages, pa.table({"p": [LONG, None]}), {}).rows
    return [row["r"] for row in jsonrows.padded_records(rows.select(["r"]))]


@pytest.mark.parametrize(
    "text",
    [
        "p::json",
        "to_json(p)",
        "to_json(p::decimal(20, 3))",
        "to_json({a: [p]}).a[1]",
        "row_to_json({a: p}).a",
        "json_object('a', p, 'b', 'x').a",
        "json_object('a', coalesce(p, 'none'), 'b', p).b",
        "json_extract(json_array(1, p), '$[1]')",
        "json_merge_patch(json_object('a', p), json_object('b', 1)).a",
        "json_extract_string(json_object('a', p), '$.a')::decimal",
    ],
)
def test_a_later_operation_is_exact(text):
    assert computed(f"({text}) * 2") == computed(text, "r * 2") == [LONG * 2, None]


def test_a_constant_is_exact_too():
    assert computed(f"to_json('{LONG}'::decimal) * 2") == [LONG * 2] * 2


def test_the_json_has_plain_digits():
    assert computed("json_object('a', p)")[0] == {"a": LONG}
    assert computed("json_object('a', p)::text")[0] == f'{{"a":{LONG}}}'
    assert computed("json_extract_string([p, p], '$[*]')") == [[str(LONG)] * 2, [None] * 2]
    assert computed("json_extract_string({a: [p]}, '$.a')")[0] == f"[{LONG}]"
    assert computed("json_value({a: p}, '$.a')") == [str(LONG), None]
    assert computed("to_json(p) || '!'")[0] == f"{LONG}!"
