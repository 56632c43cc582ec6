"""Joins by `using`, decimals within JSON, and overflows mean in a query what they mean elsewhere."""

from decimal import Decimal

import pytest

import headrace
from headrace_dscl.errors import InvalidError
from support.queries import exact_answer
from support.world import document

LONG = Decimal("12345678901234567.5")
STREAMS = """<streams>
  <stream name="s"><field name="after.amt" type="decimal"/></stream>
  <view name="passed">from s</view>
  <cube name="c" from="s"><dimension levels="k"/><measure name="total">sum(after.amt)</measure></cube>
  <cube name="by_amount" from="s">
    <dimension levels="after.amt"/><measure name="n">count(*)</measure>
  </cube>
</streams>"""


@pytest.fixture
async def node(tmp_path):
    async with headrace.embed(tmp_path) as node:
        yield node


async def rows(node, *args, **more):
    return (await exact_answer(node, *args, **more))["rows"]


async def test_using_matches_text_with_numbers_as_on_does(node):
    codes = ["007", "7", "7.6", "n/a"]
    node.engine.log.append_records("t", [{"k": k, "i": i} for i, k in enumerate(codes)])
    node.engine.log.append_records("n", [{"j": k * 10, "K": k} for k in (7, 8)])
    answers = {
        "from t join n using (k)": [["7", 1, 70]],
        "from n natural join t": [[70, 7, 1]],
        "select k from t left join n b using (k) where b.k is null order by i": [
            ["007"], ["7.6"], ["n/a"],
        ],
        "select k from t semi join n using (k)": [["7"]],
        "from n anti join t using (k)": [[80, 8]],
        "from t join (select k from n) using (k)": [["7", 1]],
        "select count(*) from t join n using (k) join n m using (k, j)": [[1]],
        "select (select max(n.k) from n), (select n.k + 1) from t join n using (k)": [[8, 8]],
    }  # fmt: skip
    for sql, expected in answers.items():
        assert await rows(node, sql) == expected, sql
    answer = await exact_answer(node, "select n.k, t.i, n.* from t join n using (k)")
    assert answer == {"columns": ["K", "i", "j", "K_"], "rows": [[7, 1, 70, 7]]}
    for query in "from t right", "from t full", "select n from t":
        with pytest.raises(InvalidError, match="cannot match k by using"):
            await rows(node, f"{query} join n using (k)")
    assert await rows(node, "select count(*) from t full join t u using (k)") == [[4]]


@pytest.mark.parametrize("is_one_body", [True, False])
async def test_a_declared_decimal_is_exact_beside_a_parent_that_is_no_object(node, is_one_body):
    await node.submit(document("", more=STREAMS))
    afters = ['{"amt":0.1,"x":"1 \\" 2"}', '"gone"', '{"amt":0.2}', "[1]", f'{{"amt":{LONG}}}', "5"]
    lines = [f'{{"k":{n // 3},"after":{after}}}\n' for n, after in enumerate(afters)]
    for body in ["".join(lines)] if is_one_body else lines:
        await node.streams.publish("s", body.encode())
    totals = [[0, Decimal("0.3")], [1, LONG]]
    for path, source in ("after.amt", "s"), ("e.after.amt", "passed e"), ("after['amt']", "s"):
        assert (
            await rows(node, f"select k, sum({path}) from {source} group by k order by k") == totals
        )
    assert await rows(node, "select after.amt * 3 from s where after.amt > 1") == [[LONG * 3]]
    assert await rows(node, cube="c", by=("k",)) == totals
    assert await rows(node, cube="c", where="after.amt * 3 = 0.3") == [[Decimal("0.1")]]
    assert await rows(node, cube="by_amount", by=("after.amt",), where="after.amt > 1") == [
        [LONG, 1]
    ]


async def test_a_value_from_before_the_declaration_stays_as_it_is(node):
    node.engine.log.append_records("s", [{"after": each} for each in ({"amt": "007"}, "gone")])
    await node.submit(document("", more=STREAMS))
    assert await rows(node, "select after.amt from s order by 1") == [["007"], [None]]


async def test_a_product_beyond_the_doubles_is_still_an_extreme(node):
    values = 1e308, "7", -1e308
    node.engine.log.append_records("s", [{"i": i, "v": v} for i, v in enumerate(values)])
    sql = "select max(v * 10), min(v * 10), arg_max(i, v * 10), list(i order by v * 10) from s"
    assert await rows(node, sql) == [[None, None, 0, [2, 1, 0]]]
    node.engine.log.append_records("words", [{"v": "Infinity"}, {"v": 7}])
    assert await rows(node, "select max(v) from words") == [[7]]
