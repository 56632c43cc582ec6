"""A query gives each event what the same text gives it as an expression."""

import random

import pytest

import headrace
from headrace_dscl.expressions import Expression
from headrace_engine.rows import jsonrows, projection, tables
from headrace_engine.stages import Fragment
from support.queries import exact_answer

NUMBERS = [7, 7.5, 2.5, 0, 1, -3]
MIXED = [*NUMBERS, 2**53 + 1, "7", "007", "7.50", "10", "n/a", True, False]
KNOWN = [("007", 7), (7, "007"), (7.5, "7.50"), (True, 1), (2.5, 7), (7, 2.5), (None, 7)]
KNOWN += [(False, 0), (0, False), (True, "7"), ("10", "7"), ("7", 7), ("7.50", None), (None, "007")]
ON_MIXED = [
    "v = w",
    "v = w + 0",
    "v <> w * 1",
    "v = abs(w)",
    "v = w::double",
    "v < w",
    "v >= 1",
    "v in (1, 7)",
    "v = w || ''",
    "v <= w || ''",
    "coalesce(w, 0)",
    "coalesce(w, v, -1.5)",
    "coalesce(w, false)",
    "coalesce(w, v)",
    "coalesce(w, 'none')",
    "case when i % 2 = 0 then v else 1 end",
    "[v, 1][1]",
    "greatest(v, w)",
    "least(v, w)",
    "greatest(v, 3)",
    "least(v, '5')",
    "v - w",
    "v // w",
    "try_cast(v as double)",
    "try_cast(v as bigint)",
]
ON_NUMBERS = ["v // w", "v // 2", "v // 2.5", "v % w", "v / w", "v = w + 0"]


def by_expression(text, events):
    """Return the value for each event that the expression does not fail on, by its `i`."""
    fragment = Fragment(columns={"r": Expression(text)}, keep=("i", "r"))
    rows, _ = projection.apply_where_possible(fragment, tables.table_of(events, 0), {})
    return {row["i"]: row["r"] for row in jsonrows.padded_records(rows)}


def comparable(value):
    return value if isinstance(value, int | str | None) else float(value)


@pytest.fixture
async def node(tmp_path):
    async with headrace.embed(tmp_path) as node:
        yield node


async def test_comparisons_and_arithmetic_agree(node):
    rng = random.Random(19)
    for name, values, texts in ("mixed", MIXED, ON_MIXED), ("numbers", NUMBERS, ON_NUMBERS):
        pairs = [
            *(KNOWN if values is MIXED else []),
            *(rng.choices(values, k=2) for _ in range(25)),
        ]
        events = [{"i": i, "v": v, "w": w} for i, (v, w) in enumerate(pairs)]
        node.engine.log.append_records(name, events)
        for text in texts:
            expected = by_expression(text, events)
            sql = f"select i, {text} from {name} where i in {tuple(expected)}"
            found = (await exact_answer(node, sql))["rows"]
            assert {i: comparable(value) for i, value in found} == expected, (text, pairs)


async def test_a_join_on_a_computed_number_is_a_hash_join(node):
    """A nested loop would make 400,000,000 comparisons, and pass the query's limit on time."""
    node.engine.log.append_records("s", [{"v": v} for v in ("007", *range(20_000))])
    sql = "select count(*) from s a join s b on a.v = b.v + 0"
    assert (await exact_answer(node, sql))["rows"] == [[20_000 + 3]]
