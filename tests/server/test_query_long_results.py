"""An integer beside fractions gives exact results within a query, also where its answer is short."""

import headrace
from support.queries import exact_answer
from support.world import document

V = 2**27 + 1
ID = 2**53 + 1
EXPECTED = {
    "select v * v % 10 from s where i = 0": V * V % 10,
    "select (v * v)::text from s where i = 0": str(V * V),
    "select try(v * v % 10) from s where i = 0": V * V % 10,
    f"select count(*) from s where v * v = {V * V - 1}": 0,
    "select id - v from s where i = 0": ID - V,
    "select square % 10 from (select i, v * v as square from s) where i = 0": V * V % 10,
    "select square % 10 from squares where i = 0": V * V % 10,
    "select sum(v * v) % 10 from s where i = 0 group by v + 1": V * V % 10,
    "select (v + 1) * 2 from s where i = 1 group by v + 1": 3,
    "from (select i, v from s) pivot (sum(v + 0.5) for i in (1))": 1,
    "select floor(v * 2) * 5 from s where i = 1 group by floor(v * 2)": 5,
}


async def test_a_result_beyond_a_double_is_exact_within_a_query(tmp_path):
    view = '<streams><view name="squares">select i, v * v as square from s</view></streams>'
    async with headrace.embed(tmp_path) as node:
        await node.submit(document("", more=view))
        node.engine.log.append_records("s", [{"i": 0, "v": V, "id": ID}, {"i": 1, "v": 0.5}])
        for sql, expected in EXPECTED.items():
            assert (await exact_answer(node, sql))["rows"] == [[expected]], sql
