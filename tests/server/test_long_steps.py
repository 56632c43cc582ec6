"""A step beyond 2^53 is exact in a cube's measure and in a PIVOT, though the answer is short."""

from decimal import Decimal

import headrace
from support.queries import exact_answer
from support.world import document

V = 2**27 + 1
W = 2**52 + 1
EVENTS = [{"i": 0, "v": V, "w": W, "id": 2**53 + 1}, *[{"i": 0, "w": W}] * 2]
EVENTS += [{"i": 1, "v": 0.5, "w": 0.5}]
MEASURES = {
    "sum(w) % 10": [3 * W % 10, Decimal("0.5")],
    "sum(v * v % 10)": [V * V % 10, Decimal("0.25")],
    "max(v * v) % 10": [V * V % 10, Decimal("0.25")],
    "sum(coalesce(v, 0) * v) % 10": [V * V % 10, Decimal("0.25")],
    "sum(case when v > 1 then v * v else 0 end) % 10": [V * V % 10, 0],
    "max(id - w)": [2**52, None],
    "sum(w)::text": [str(3 * W), "0.5"],
    "sum(w)": [3 * W, Decimal("0.5")],
    "sum(v + 1) * 2": [2 * V + 2, 3],
}


async def test_a_measure_is_exact(tmp_path):
    cubes = "".join(
        f'<cube name="c{n}" from="s"><dimension levels="i"/><measure name="m">{text}</measure></cube>'
        for n, text in enumerate(MEASURES)
    )
    async with headrace.embed(tmp_path) as node:
        await node.submit(document("", more=f"<streams>{cubes}</streams>"))
        node.engine.log.append_records("s", EVENTS)
        for n, (text, expected) in enumerate(MEASURES.items()):
            rows = (await exact_answer(node, cube=f"c{n}", by=("i",)))["rows"]
            assert [value for _, value in rows] == expected, text
        where = f"v * v % 10 = {V * V % 10}"
        assert (await exact_answer(node, cube="c0", where=where))["rows"] == [[W % 10]]


async def test_the_aggregate_of_a_pivot_is_exact(tmp_path):
    def pivot(text):
        return f"from (select 1 g, * from s) pivot ({text} for i in (0, 1) group by g)"

    more = {
        "sum(distinct w) + 9007199254740992": [W + 2**53, 2**53],
        "sum(w) filter (w > 1) % 10": [3 * W % 10, None],
        "avg(v::decimal)": [V, Decimal("0.5")],
    }
    async with headrace.embed(tmp_path) as node:
        node.engine.log.append_records("s", EVENTS)
        for text, expected in (MEASURES | more).items():
            assert (await exact_answer(node, pivot(text)))["rows"] == [[1, *expected]], text
        for name in "vw":
            answer = await exact_answer(node, pivot(f"sum({name}), count(v) as n"))
            assert answer["columns"] == ["g", f"0_sum({name})", "0_n", f"1_sum({name})", "1_n"]
