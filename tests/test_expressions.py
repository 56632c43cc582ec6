"""One language of expressions, whichever of the two evaluators computes it."""

import json

import duckdb
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from headrace_dscl.errors import InvalidError
from headrace_dscl.expressions import Expression, catalogue
from headrace_dscl.expressions.evaluate import NeedsDuckDbError
from headrace_engine.rows import projection
from support.world import document

VALUES = {
    "i": 7,
    "big": 2**62 + 1,
    "d": -2.5,
    "s": "Ab",
    "yes": True,
    "none": None,
    "xs": [3, 1, 2],
    "o": {"n": 4},
}


def numbers_like(leaves, operators):
    def grow(inner):
        return st.builds("({} {} {})".format, inner, st.sampled_from(operators), inner) | st.builds(
            str.format, st.sampled_from(["(- {})", "abs({})", "coalesce(none, {})"]), inner
        )

    return st.recursive(st.sampled_from(leaves), grow, max_leaves=5)


wholes = numbers_like(
    [
        "0",
        "1",
        "3",
        "-7",
        "2147483647",
        "i",
        "$big",
        "none",
        "xs[2]",
        "xs[-1]",
        "xs[9]",
        "o.n",
        "o.no",
        "len(xs)",
    ],
    ["+", "-", "*", "//", "%"],
)
reals = numbers_like(
    ["0", "3", "i", "0.0", "1.8", "d", "1e300", "none"], ["+", "-", "*", "/", "//", "%"]
)
texts = st.sampled_from(
    ["s", "'ab'", "''", "'é'", "lower(s)", "upper(s)", "(s || i)", "(s || none)"]
)
comparisons = st.sampled_from(["=", "<>", "<", "<=", ">", ">=", "is distinct from"])
truths = st.recursive(
    st.builds("({} {} {})".format, wholes | reals, comparisons, wholes | reals)
    | st.builds("({} {} {})".format, texts, comparisons, texts)
    | st.builds("({} in ({}, {}))".format, wholes, wholes, wholes)
    | st.builds("({} not between {} and {})".format, reals, reals, reals)
    | st.sampled_from(["yes", "false", "null", "(none is null)", "(yes is not true)"]),
    lambda inner: (
        st.builds("({} {} {})".format, inner, st.sampled_from(["and", "or"]), inner)
        | inner.map("(not {})".format)
    ),
    max_leaves=3,
)
cases = st.builds("case when {} then {} else {} end".format, truths, wholes, wholes)


@settings(max_examples=600)
@given(wholes | reals | texts | truths | cases)
@example("case when true then big else 2.5 end")
@example("coalesce(big, 2.5)")
def test_the_small_evaluator_agrees_with_duckdb(text):
    expression = Expression(text)
    values = VALUES | {f"${name}": value for name, value in VALUES.items()}
    try:
        for part in expression.tree.walk():
            Expression("", part).evaluate(values.get)
        small = expression.evaluate(values.get)
    except NeedsDuckDbError:
        return
    assert small == projection.evaluate(expression, values)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1 / 0", None),
        ("2147483647 + 1", 2**31),
        ("order.total * 1.2", 12.0),
        ("order.`odd name` || order['odd name']", "xx"),
        ("order.items[2].sku", "b"),
        ("len(order.items)", 2),
        ("end + 1", 3),
        ("'12' + 1", 13),
        ("round(2.567, end)", 2.57),
        ("{a: [1, 2], 'b c': {}}", {"a": [1, 2], "b c": {}}),
        ("list_sum([1, 2, end])", 5),
        ("cast('9007199254740993' as int)", 2**53 + 1),
        ("at + interval 90 minutes", "2026-03-01T11:30:00Z"),
        ("at + interval '1 day'", "2026-03-02T10:00:00Z"),
        ("hour(at)", 10),
        ("extract(year from at)", 2026),
        ("strftime(at, '%d.%m')", "01.03"),
        ("at > timestamp '2026-03-01 09:59'", True),
        ("at - '2026-03-01T09:00:00Z' > interval 30 minutes", True),
        ("date_diff('day', date '2026-02-27', at)", 2),
        ("case end when 1 then 'one' when 2 then 'two' end", "two"),
        ("'it''s' like 'it_s' and 2 in [1, 2]", True),
        ("if(end > 1, 'many', 0)", "many"),
        ("'abcdef'[2:3]", "bc"),
        ("2 ** 10", 1024),
        ("trap || '!'", "'); drop table t; --!"),
        ("replace(trap, 'drop', 'keep')", "'); keep table t; --"),
    ],
)
def test_values_in_control_flow_and_in_a_stage(world, text, expected):
    row = {"order": {"total": 10, "odd name": "x", "items": [{"sku": "a"}, {"sku": "b"}]}, "end": 2}
    row |= {"at": "2026-03-01T12:00:00+02:00", "trap": "'); drop table t; --"}
    world.feed("in", [row])
    stage = f'<pipeline from="in" to="out"><derive name="v"><![CDATA[{text}]]></derive></pipeline>'

    values = [f"{name}={json.dumps(value)}" for name, value in row.items()]
    run = world.run(
        document(f'<assign variable="v"><![CDATA[{text}]]></assign>{stage}', "v order end at trap"),
        values=values,
    )
    assert run["error"] is None
    assert (run["variables"]["v"], [row["v"] for row in world.rows("out")]) == (
        expected,
        [expected],
    )


def test_an_integer_that_overflows_is_an_error(world):
    error = world.run(document('<assign variable="v">9223372036854775807 + 1</assign>', "v"))[
        "error"
    ]
    assert error["kind"] == "rejected"
    assert "verflow" in error["message"]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("now()", "restart"),
        ("current_timestamp", "restart"),
        ("random()", "restart"),
        ("(select 1)", "subquery"),
        ("sum(x) over ()", "OVER"),
        ("read_text('x')", "no function"),
        ("approx_count_distinct(x)", "no function"),
        ("abs(1, 2)", "2 arguments"),
        ("extract(year from a, b)", "3 arguments"),
        ("1; 2", "unexpected"),
        ("(" * 500 + "1" + ")" * 500, "deep"),
        ("1" + " + 1" * 500, "deep"),
    ],
)
def test_what_is_outside_the_subset_is_refused(text, said):
    with pytest.raises(InvalidError, match=said):
        Expression(text)


@settings(max_examples=500)
@given(
    st.lists(
        st.sampled_from(
            [
                *"()[]{},.:-+*<=1a'`$",
                "case",
                "when",
                "end",
                "not",
                "in",
                "is",
                "interval",
                "day",
                "sum",
                "cast",
                "as",
                "::",
                "int",
            ]
        ),
        max_size=8,
    )
)
def test_any_text_is_parsed_or_refused_with_a_hint(words):
    try:
        assert Expression(" ".join(words)).tree.op
    except InvalidError as error:
        assert error.hint


def test_duckdb_has_every_function_of_the_catalogue():
    known = {
        name for (name,) in duckdb.sql("SELECT function_name FROM duckdb_functions()").fetchall()
    }
    listed = {
        line.split()[0] for line in (catalogue.SCALARS + catalogue.AGGREGATES).splitlines() if line
    }
    assert listed - known <= {"coalesce", "if", "ifnull"}
