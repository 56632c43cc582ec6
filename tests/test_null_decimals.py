"""Whether a fallback is a decimal depends on its row and on declarations, and never on its batch."""

from decimal import Decimal

import pyarrow as pa
import pytest

from headrace_dscl.expressions import Expression
from headrace_engine.rows import jsonrows, projection, tables
from headrace_engine.rows.null_decimals import DECLARED_DECIMALS
from headrace_engine.stages import Fragment
from support.world import document

LONG = Decimal("12345678901234567.89")
ROWS = [
    {"price": LONG, "n": 2, "w": 1, "o": {"p": LONG}, "l": [{"p": LONG}]},
    {"price": None, "n": 1, "w": 1, "o": {"p": None}, "l": [{"p": None}]},
    {"price": Decimal(2), "n": None, "w": "7", "o": None, "l": []},
    {"price": None, "n": None, "w": 2.5, "o": {"q": 1}, "l": None},
]
DOUBLE_THIRD = "0.3333333333333333"
DECIMAL_THIRD = "0.333333333333333333"


def results(texts, rows, declared=()):
    """Return each row's value of the last expression, which may read the one before as `r`."""
    fragments = [Fragment(columns={"r": Expression(text)}) for text in texts]
    table = tables.concat_unmarked([tables.table_of([row], 0) for row in rows])
    found = projection.apply(fragments, table, {DECLARED_DECIMALS: declared}).rows
    return [row["r"] for row in jsonrows.padded_records(found.select(["r"]))]


@pytest.mark.parametrize(
    ("text", "is_decimal_if_declared"),
    [
        ("coalesce(price, 1)", True),
        ("coalesce(price * n, 1)", True),
        ("coalesce(price, n)", True),
        ("case when n = 2 then price else 1 end", True),
        ("greatest(price, 1)", True),
        ("[price, 1][2]", True),
        ("least(price, w)", True),
        ("coalesce(o.p, 1)", True),
        ("coalesce(l[1].p, 1)", False),
    ],
)
def test_a_null_is_a_decimal_only_if_it_is_declared_one(text, is_decimal_if_declared):
    for declared in [], ["price", "o.p"]:
        third = [f"({text} / 3)::text"]
        together = results(third, ROWS, declared)
        assert together == [results(third, [row], declared)[0] for row in ROWS]
        is_decimal = declared and is_decimal_if_declared
        assert together[1] == (DECIMAL_THIRD if is_decimal else DOUBLE_THIRD)


def test_a_null_that_an_earlier_stage_has_computed_has_no_type():
    assert results(["price * 2", "(coalesce(r, 1) / 3)::text"], ROWS)[1] == DOUBLE_THIRD


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("{a: v}::text", f'{{"a":{LONG}}}'),
        ("[v, -v, 0.5]::text", f"[{LONG},-{LONG},0.5]"),
        ("[v, '1.50']::text", f'[{LONG},"1.50"]'),
        ("{a: [v, 'x', null]}::text", f'{{"a":[{LONG},"x",null]}}'),
        ("{b: [v], a: 7.0, c: null} || ''", f'{{"a":7,"b":[{LONG}]}}'),
        ("{a: v} = {a: v + 0.01}", False),
        ("{a: v - v + 0.5} = {a: 0.5}", True),
    ],
)
def test_a_decimal_keeps_its_digits_in_the_text_of_a_container(text, expected):
    rows = pa.table({"v": [LONG]})
    found = projection.apply([Fragment(columns={"r": Expression(text)})], rows, {}).rows
    assert found["r"].to_pylist() == [expected]


@pytest.mark.parametrize("batch_bytes", [10, 2**20])
def test_a_pipeline_knows_which_nulls_are_declared(world, set_batch_bytes, batch_bytes):
    set_batch_bytes(batch_bytes)
    world.feed("in", [{"price": 2.5}, {"price": None}])
    streams = '<streams><stream name="in"><field name="price" type="decimal"/></stream></streams>'
    pipeline = """<pipeline from="in" to="out"><derive name="copy">price</derive>
        <derive name="own">(coalesce(price, 1) / 3)::text</derive>
        <derive name="other">(coalesce(copy, 1) / 3)::text</derive></pipeline>"""
    world.run(document(pipeline, more=streams))
    last = world.rows("out")[-1]
    assert (last["own"], last["other"]) == (DECIMAL_THIRD, DOUBLE_THIRD)
