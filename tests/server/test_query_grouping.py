"""Wherever a query groups or matches mixed values, the text "7" is 7, as it is for `=` and in a key."""

import pytest

import headrace
from headrace_dscl.errors import InvalidError
from support.queries import exact_answer

VALUES = [7, "7", 7.0, "007", 1.5, "1.5", "1.50", "n/a", True, "true"]
SIZES = [1, 1, 1, 2, 2, 3]
GROUPS = [
    "select v, count(*) n from s group by v order by v",
    "select s.v || '!', count(*) n from s group by V having v is not null",
    "select v as k, count(*) n from s group by k",
    "select o.v, count(*) n from s group by 1",
    "select coalesce(v, 'none'), count(*) n from s group by all order by all",
    "select *, count(*) n from (select v from s) group by all",
    "select v, count(*) n from s group by rollup (v) having grouping(v) = 0",
    "select count(*) n from s group by v",
    "select distinct v, count(*) over (partition by v) n from s",
    "select count(*) n from (select distinct v from s) a join s using (v) group by v",
]
COUNTS = [
    "select count(distinct v) from s",
    "select len(list(distinct v order by v)) from s",
    "select list_unique(list(v)) from s",
    "select count(*) from (select distinct * exclude (i, o) from s)",
    "select count(*) from (select distinct columns('v') from s)",
    "with recursive r as (select v from s union select v from r) select count(*) from r",
    "select count(*) from (select distinct on (v) i from s order by v, i)",
    "select count(*) from (select v from s union select v from s)",
    "select count(*) + 1 from (select v from s except select 7)",
]


@pytest.fixture
async def node(tmp_path):
    async with headrace.embed(tmp_path) as node:
        events = [{"i": i, "v": v, "o": {"v": v}} for i, v in enumerate(VALUES)]
        node.engine.log.append_records("s", events)
        yield node


async def rows(node, sql):
    return (await exact_answer(node, sql))["rows"]


async def test_values_that_are_one_key_are_one_group(node):
    for sql in GROUPS:
        assert sorted(row[-1] for row in await rows(node, sql)) == SIZES, sql
    for sql in COUNTS:
        assert await rows(node, sql) == [[len(SIZES)]], sql

    sql = "select v, list(v order by i) from s where i < 3 group by v"
    answer = await exact_answer(node, sql)
    assert answer["columns"][0] == "v"
    assert answer["rows"] == [[7, [7, "7", 7]]]
    with pytest.raises(InvalidError, match="cannot take v, whose values are of mixed types"):
        await rows(node, "select (select count(*) where s.v is null) from s group by v")
