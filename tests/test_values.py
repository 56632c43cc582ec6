"""A value means one thing: a row gets what it would get alone, and decimals are exact."""

import json
import os
import random
from decimal import Decimal

import duckdb
import pyarrow as pa
import pytest

from headrace_dscl.errors import InvalidError
from headrace_dscl.expressions import Expression
from headrace_dscl.expressions.sql import Sql, Translator
from headrace_dscl.shapes import JSON
from headrace_dscl.values import from_setting
from headrace_engine.rows import jsonrows, projection, tables
from headrace_engine.rows.decimals import decimals_of
from headrace_engine.stages import Fragment
from support.world import document

ID = 2**53 + 1
FAILS = "the row fails"
NUMBERS = [None, 0, 2, 7, 7.0, -9, 10, 0.5, -7.5, 3_000_000_001, 2**53]
POOLS = [
    NUMBERS,
    [*NUMBERS, ID, 2**63 - 1, 1e300],
    [None, 2, 9, 0.5, ID, 2**64, "10", "7", str(ID), "n/a", True, {}, [2, 7], {"n": 9}],
    [None, "10", "9", "n/a", "2026-03-01T10:00:00Z"],
    [None, [], [2, 7], [7.0, 0.5], [10, None], ["a"], [7, "a"], [[2]]],
    [None, {"n": 9}, {"n": 10, "m": 0.5}, {"m": 2, "n": "x"}, {"N": 2}, {"n": {}}, {"n": [7]}],
]
EXPRESSIONS = """
a > b; a = b; a <> 7; a <= 9.5; a = 'n/a'; a is distinct from b; a in (7, 10); a in (b, 'n/a')
a between b and 10; a in b; least(a, b); greatest(a, b, 5); nullif(a, b); a > 5 or b > 5
not (a > 5 and b > 5); a + b; a - 1; a * b * b + 1; a / b; a // b; a % b; -a; a ** 2; abs(a)
round(a, 1); round(1.2345, a); floor(a) * b; a::varchar; a::int; a::double; try_cast(a as int)
a::decimal * b; a::boolean; a::json; a || b; concat(a, '-', b); a like '7'; upper(a); len(a)
hash(a); hex(a); printf('%.1f %s', a, b); format('{}', a); repeat('x', a % 3); [1, 2, 3][a]
a[1]; a[b]; a.n > b.n; a.n[1]; a['n' || '']; coalesce(a, b); coalesce(a, 0); coalesce(a, 0.5)
coalesce(a, 'none'); coalesce(a, b) > 8; case when a is null then b else a end; [a, b]; {x: a}
if(a > 5, a, b)::varchar; list_sum(a); list_max(a); list_sort(a); array_to_string(a, '-')
list_reverse(a)::varchar; list_concat(a, [1]); a || [1]; contains(a, 7)
list_contains(a, 7); json_type(a); json_keys(a); to_json(a); year(a); date '2026-03-01' + a % 9
a + interval 1 day; interval (a % 9) hours; a - b > interval 1 hour; split_part('p-q', '-', a)
"""


def plain(value):
    """Return a JSON value without the null members, which are the same as absent ones."""
    if isinstance(value, dict):
        return {name: plain(inner) for name, inner in value.items() if inner is not None}
    return [plain(item) for item in value] if isinstance(value, list) else value


def computed(text, rows):
    """Return the value of an expression for each row, with every digit as it is written out."""
    table = rows if isinstance(rows, pa.Table) else tables.table_of(rows, 0)
    fragment = Fragment(columns={"v": Expression(text)})
    result, reasons = projection.apply_where_possible(fragment, table, {})
    written = json.loads(jsonrows.padded_array(result), parse_float=Decimal)
    values = (plain(record["v"]) for record in written)
    return [FAILS if index in reasons else next(values) for index in range(len(table))]


def alone(row):
    return {name: 7 if value == 7.0 else value for name, value in row.items()}


@pytest.mark.parametrize("seed", range(int(os.environ.get("SEEDS", "1"))))
def test_a_batch_gives_each_row_what_it_gives_alone(seed):
    rng = random.Random(seed)
    wrong = []
    for text in EXPRESSIONS.strip().replace("\n", ";").split(";"):
        pools = {name: rng.choice(POOLS) for name in "ab"}
        rows = [{name: rng.choice(pool) for name, pool in pools.items()} for _ in range(5)]
        for row, together in zip(rows, computed(text, rows), strict=True):
            if [together] != (expected := computed(text, [alone(row)])):
                wrong.append((text, row, together, expected))
    assert not wrong, "\n".join(map(str, wrong))


@pytest.mark.parametrize(
    ("text", "values", "expected"),
    [
        ("a > 9", [10, 9, "10", 0.5, "n/a", {}, None], [True, False, True, False, FAILS, FAILS, None]),
        ("a = 1", [True, False, None], [True, False, None]),
        ("a in (1, 2)", [True, False, 1, "1"], [True, False, True, True]),
        ("a <> 'n/a'", [7, "n/a", True, [1]], [True, False, True, True]),
        ("a.n > a.m", [{"n": 9, "m": 10}, {"n": 10, "m": 9}, {}, 3], [False, True, None, None]),
        (f"a = {ID}", [ID, ID - 1, str(ID), str(ID - 1), 0.5], [True, False, True, False, False]),
        (f"a = {ID}", [ID - 1, 0.5], [False, False]),
        ("a > 5", ["1e30", "5.5", "NaN"], [True, True, None]),
        ("coalesce(a, 0.5)", [ID, None], [ID, Decimal("0.5")]),
        ("coalesce(a, 0)", [str(ID), "1.5", None], [ID, Decimal("1.5"), 0]),
        ("greatest(a, 0.5)", [ID, 0], [ID, Decimal("0.5")]),
        ("a // 2", [7, 7.5, -7], [3, 3, -3]),
        ("'#' || a", [7, 7.5, -0.0], ["#7", "#7.5", "#0"]),
        ("a * 1000001", [10**12 + 1, 0.5], [(10**12 + 1) * 1000001, Decimal("500000.5")]),
        ("a * 1000001", [-(10**12) - 1, 0.5], [-(10**12 + 1) * 1000001, Decimal("500000.5")]),
        ("len(a)", [{"n": 1}, {"N": 1}, {}, [1], "xy"], [FAILS, FAILS, FAILS, 1, 2]),
        ("json_extract(a, '$.n')", [{"n": 1}, {"N": 2}, '{"n": 3}'], [1, None, 3]),
        ("a * a", [10**10, 3, ID], [10**20, 9, FAILS]),
        ("['p', 'q'][a]", [2, 0.5], ["q", FAILS]),
        ("a::varchar", [{"y": 1, "x": "7.0"}, {"y": 0.5, "z": 1}], ['{"x":"7.0","y":1}', '{"y":0.5,"z":1}']),
    ],
)  # fmt: skip
def test_a_value_keeps_its_kind_among_others(text, values, expected):
    assert computed(text, [{"a": value} for value in values]) == expected


def test_a_row_that_fails_says_why():
    rows = tables.table_of([{"a": 1}, {"a": "n/a"}, {"a": [1]}], 0)
    _, reasons = projection.apply_where_possible(Fragment(where=Expression("a + 1 > 0")), rows, {})
    assert reasons == {
        1: "cannot compute a + 1 > 0 where a is \"n/a\": Could not convert string 'n/a' to DOUBLE",
        2: "cannot compute a + 1 > 0 where a is [1]: a boolean, a list or an object is not a number",
    }


def test_a_name_reads_another_spelling_only_if_its_own_is_absent():
    assert computed("temp + 0", [{"Temp": 2}, {"TEMP": "3"}]) == [2, 3]
    assert computed("temp", [{"temp": 1}, {"Temp": 3}]) == [1, None]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("list(a < b)", [True, False, False, False, True]),
        ("list(a = b)", [False, True, False, False, False]),
        ("list(a in (7, 'x'))", [False, True, False, False, True]),
        ("list(greatest(a, b)::varchar)", ["10", "7", str(ID), "9", "y"]),
        ("max(b) filter (where a <> 'x')::varchar", str(ID - 1)),
    ],
)
def test_one_query_compares_json_by_value(text, expected):
    """A cube cannot split its rows by kind."""
    pairs = [(9, 10), (7, 7.0), (ID, float(ID - 1)), ("9", "10"), ("x", "y")]
    columns = {name: [json.dumps(pair[n]) for pair in pairs] for n, name in enumerate("ab")}
    sql = Translator({}.get, lambda name: Sql(f"{name}::JSON", JSON)).translate(
        Expression(text).tree
    )
    with duckdb.connect(config={"threads": 1}) as db:
        assert db.from_arrow(pa.table(columns)).aggregate(sql.text).fetchall() == [(expected,)]


@pytest.mark.parametrize(
    ("text", "price", "expected"),
    [
        ("price * 3", "0.10", "0.3"),
        ("price * 1.1", "99999999999999.99", "109999999999999.989"),
        ("price * -price", "1234567890.123456789", "-1524157875323883675.019051998750190521"),
        ("price * count + half", "0.10", "0.8"),
        ("price + 0.2 = 0.3", "0.1", True),
        ("price = 99999999999999.99", "99999999999999.98", False),
        ("price in (0.1, -99999999999999.99)", "-99999999999999.99", True),
        ("price > half", "0.500000000000000001", True),
        ("price / 4", "99999999999999.99", "24999999999999.9975"),
        ("price / -3", "2", "-0.666666666666666667"),
        ("price / (price / 3)", "9999999999999", "3"),
        ("price / 0", "1", None),
        ("round(price / 3 * 1.1, 2)", "1", "0.37"),
        ("[price // 2, price % 2, -price, floor(price)]", "7.5", ["3", "1.5", "-7.5", "7"]),
        ("round(price, count - 5)", "1.005", "1.01"),
        ("coalesce(nullif(price, 1), 0.1) * 3", "1", "0.3"),
        ("{p: [price], q: {}}", "99999999999999.99", {"p": ["99999999999999.99"], "q": {}}),
        ("price || ' ' || price::decimal(9, 2) = '12.5 12.50'", "12.50", True),
        ("'0.1234567'::decimal + 1.1::decimal", "0", "1.2234567"),
        ("price * price", "1e10", FAILS),
        ("price * price", "1e-10", FAILS),
        ("price + price", "9e19", FAILS),
    ],
)
def test_decimals_are_exact(text, price, expected):
    def exact(value):
        if isinstance(value, dict):
            return {name: exact(inner) for name, inner in value.items()}
        if isinstance(value, list):
            return [exact(item) for item in value]
        return Decimal(value) if isinstance(value, str) and value != FAILS else value

    columns = {
        "price": decimals_of(pa.array([price])),
        "count": [7],
        "half": [0.5 if ">" in text else 0.1],
    }
    assert computed(text, tables.stamped(pa.table(columns), 0)) == [exact(expected)]
    if expected != FAILS:
        values = {"price": Decimal(price), "count": 7, "half": columns["half"][0]}
        assert projection.evaluate(Expression(text), values) == exact(expected)


MONEY = """<dscl>
  <variables>
    <variable name="price"><value type="decimal">0.10</value></variable>
    <variable name="total"><value type="decimal">0</value></variable>
    <variable name="rows"/>
    <variable name="report"/>
  </variables>
  <composition>
    <assign variable="total">price * 3 + 99999999999999.99</assign>
    <query>select 0.1::decimal(9, 2) as fee, $total as total<result variable="rows"/></query>
    <wait for="1h"/>
    <assign variable="report">{fee: rows[1].fee * 3, total: [total - 0.01], asked: rows[1].total}</assign>
  </composition>
</dscl>"""


@pytest.mark.parametrize("crashes", [[], [2, 2, 2]])
def test_control_flow_keeps_decimals_exact_across_crashes(world, crashes):
    run = world.run_crashing(MONEY, crashes, values=["price=0.20"])
    assert run["error"] is None
    assert run["variables"]["report"] == {
        "fee": Decimal("0.3"),
        "total": [Decimal("100000000000000.58")],
        "asked": Decimal("100000000000000.59"),
    }


def test_a_decimal_variable_is_printed_as_a_number(shell):
    shell.write("money.xml", MONEY.replace('<wait for="1h"/>', ""))
    printed = shell("run", "money.xml", "--json", "--set", "price=1e-18").stdout
    variables = json.loads(printed, parse_float=Decimal)["variables"]
    assert variables["total"] == Decimal("99999999999999.990000000000000003")


def test_a_decimal_variable_refuses_what_it_would_round():
    with pytest.raises(InvalidError, match="not of type decimal"):
        from_setting("0.1234567890123456789", "decimal")


@pytest.mark.parametrize("batch_bytes", [10, 2**20])
def test_a_name_that_a_pipeline_has_seen_never_reads_its_twin(world, set_batch_bytes, batch_bytes):
    set_batch_bytes(batch_bytes)
    world.feed("in", [{"t": 55, "T": 1}, {"T": 2}, {"t": 56}])
    world.run(document('<pipeline from="in" to="out"><derive name="v">t + 0</derive></pipeline>'))
    assert [row["v"] for row in world.rows("out")] == [55, None, 56]
