"""On values of mixed types a query is right, or it is refused with the cast that helps."""

import json
import re

import pytest

import headrace
from headrace_dscl.errors import InvalidError
from headrace_engine.questions import Question
from support.world import document

BIG = 2**53 + 1
ROOT = 94906267  # Its square is odd, and above 2^53.
VIEWS = """<streams>
    <view name="squares">select g, d * d as square from doubles</view>
    <cube name="c" from="doubles"><dimension levels="g"/>
      <measure name="total">sum(d)</measure><measure name="mean">avg(d)</measure></cube>
</streams>"""
STREAMS = {
    "s": [
        {"i": 1, "v": 10, "o": {"x": 10}, "l": [10, 9, BIG, 0.5], "j": [10], "w": ROOT, "f": 9.0},
        {"i": 2, "v": 9, "o": {"x": 9}, "l": [BIG, 2], "j": [9, 1], "w": 0.5, "f": 0.5},
        {"i": 3, "v": "n/a", "o": {"x": "n/a"}, "j": [9], "w": "2", "t": {"x": 9}},
        {"i": 4, "j": {"a": 10}, "t": {"x": 10}},
        {"i": 5, "j": {"a": 9}},
        {"i": 6, "j": 3},
    ],
    "doubles": [{"g": "a", "d": BIG - 2}, {"g": "a", "d": 2}, {"g": "b", "d": 0.5}, {"g": "c", "d": ROOT}],
}  # fmt: skip
RIGHT = {
    "select min, max from (summarize s) where column_name in ('i', 'v', 'o')": [
        ["1", "6"], ["9", "10"], ['{"x":9}', '{"x":10}'],
    ],
    "select list_sort(l), list_reverse_sort(l), l.list_grade_up() from s where i = 1": [
        [[0.5, 9, 10, BIG], [BIG, 10, 9, 0.5], [4, 2, 1, 3]]
    ],
    "select list_max(l), list_min(l), list_sum(l) from s where i = 2": [[BIG, 2, BIG + 2]],
    "select list_filter(l, lambda x: x > 9), [x + 1 for x in l if x >= 10] from s where i = 1": [
        [[10, BIG], [11, BIG + 1]]
    ],
    "select list_transform(l, lambda l, n: l * n) from s where i = 2": [[[BIG, 4]]],
    "select list_filter(list(o), lambda e: e.x > 9) from s where i < 3": [[[{"x": 10}]]],
    "select list_filter([9.5, 11], lambda x: x < v) from s where i = 1": [[[9.5]]],
    "select list_contains(l, 9.0), len(l), len(j) from s where i = 1": [[True, 4, 1]],
    "select i from s where i < 4 order by o": [[2], [1], [3]],
    "select o from s where i < 3 order by all": [[{"x": 9}], [{"x": 10}]],
    "select max(o), arg_min(i, [v]), list(i order by (v, i))[1] from s where i < 3": [[{"x": 10}, 2, 2]],
    "select i from s order by j": [[6], [3], [2], [1], [5], [4]],
    "select a.j > b.j from s a, s b where a.i = 1 and b.i = 3": [[True]],
    "select i from s where o = {'x': 9.0} or j = [10] order by i": [[1], [2]],
    "select median(v), percentile_disc(0.1) within group (order by v) from s where i < 3": [[9.5, 9]],
    "select 9 in l, 1 in j, l[2:2] || [3] from s where i = 1": [[True, False, [9, 3]]],
    "select count(*) over (order by w * 2 range 3 preceding) from s where i < 4 order by i": [[1], [1], [2]],
    "select max(v), (select count(*) from s b where b.i < max(a.i)) from s a": [[10, 5]],
    "select max(i::text::json), max((i * 2)::json) from s": [[6, 12]],
    "select v.max() from s": [[10]],
    "select max(t -> 'x') from s": [[10]],
    "select count(distinct coalesce(v, '9')) from s": [[3]],
    "from (select v from s) pivot (count(*) for v in (9, 'n/a'))": [[1, 1]],
    "select w * w, round(l[3], 2), +l[3] from s where i = 1": [[ROOT**2, BIG, BIG]],
    "select l[3] + f from s where i = 1": [[BIG + 9]],
    "select sum(d) from doubles group by g order by g": [[BIG], [0.5], [ROOT]],
    "select square from squares where g > 'a' order by 1": [[0.25], [ROOT**2]],
    "select i, sum(i) + i, grouping(i) > 0, count(v) from s group by i order by 1 limit 1": [[1, 2, False, 1]],
    "select max(columns('^i$')) as \"m\\0\", count(v) from s": [[6, 3]],
    "select list_reduce(try_cast(l as double[])[:2], lambda a, b: a + b) from s where i = 1": [[19]],
}  # fmt: skip
REFUSED = {
    "select list_aggregate(l, 'max') from s": r"list_aggregate\(\) cannot take l.*double\[\]",
    "select list_reduce(l, lambda a, b: greatest(a, b)) from s": r"list_reduce\(\) .*double\[\]",
    "select histogram(v, [9, 10]) from s": r"histogram\(\) cannot take v.* mixed types.*as double",
    "select a.o < b.o from s a, s b": "< cannot take a.o.* one of its members",
    "from s order by map([1], [v])": r"map\(\) cannot take",
    "from s order by v collate nocase": "collate cannot take v",
    "from s where columns('^v$') > 9": "may be of mixed types",
    "select greatest(*columns('^[vw]$')) from s": "may be of mixed types",
    "from s a asof join s b using (v)": "asof join cannot take v",
    "from s join (select f as v from s) using (v)": "using cannot take v.*join with on",
    "select v from s except select f from s": "except cannot take column 1",
    "from s where (i, v) in (select i, f from s)": "one column at a time",
    "select max(vv), v from s": "vv.* not found",
}


@pytest.fixture
async def node(tmp_path):
    async with headrace.embed(tmp_path) as node:
        await node.submit(document("", more=VIEWS))
        for name, events in STREAMS.items():
            node.engine.log.append_records(name, events)
        yield node


async def outcome(node, *args, **more):
    """Return a query's rows, or the text of its refusal."""
    try:
        parts = [part async for part in node.warehouse.answer(Question(*args, **more), "json")]
    except InvalidError as error:
        return f"{error.message}; {error.hint}"
    return json.loads(b"".join(parts))["rows"]


async def test_mixed_values_are_never_ordered_as_text_or_rounded(node):
    found = {sql: await outcome(node, sql) for sql in RIGHT | REFUSED}
    wrong = [sql for sql, rows in RIGHT.items() if found[sql] != rows]
    wrong += [sql for sql, text in REFUSED.items() if not re.search(text, str(found[sql]))]
    assert not wrong, "\n".join(f"{sql}: {found[sql]}" for sql in wrong)


async def test_a_fraction_in_another_cell_rounds_no_sum(node):
    cells = await outcome(node, cube="c", by=("g",))
    assert cells == [["a", BIG, BIG / 2], ["b", 0.5, 0.5], ["c", ROOT, ROOT]]


async def test_a_long_answer_is_whole_and_exact_to_its_last_row(node):
    sql = "select d * n from doubles, range(40000) t(n) where g = 'b' order by n"
    assert await outcome(node, sql) == [[n / 2] for n in range(40000)]
    last = f"select d * if(n = 39999, {ROOT}, 1) from doubles, range(40000) t(n) where g = 'c' order by n"
    assert await outcome(node, last) == [[ROOT]] * 39999 + [[ROOT**2]]
