"""A field with decimals in some events and doubles in others gives one result in any batches."""

import json
from decimal import Decimal

import pyarrow as pa
import pytest

import headrace
from headrace_engine.log.batches import EncodedBatch
from headrace_engine.rows import tables
from support.aggregating import ROWS_KEPT, aggregate
from support.world import document

LONG = Decimal("12345678901234567.89")


def batch(key, value):
    return pa.table({"k": [key], "v": [value], "n": [0]})


@pytest.mark.parametrize("more", [{}, ROWS_KEPT])
def test_a_window_s_decimals_change_no_other_window(more):
    values = {
        "a": [Decimal("1.10"), 0.1, 0.2],
        "b": [0.1, 0.2],
        "c": [1, 2, 2],
        "d": [LONG, LONG],
        "e": [1e-30],
    }
    calls = {"total": "sum(v)", "mean": "avg(v)", "var": "var_pop(v)", "hi": "max(v)", **more}
    if more:
        calls |= {"middle": "median(v)", "once": "sum(distinct v)"}

    def rows(keys):
        batches = [batch(key, value) for key in keys for value in values[key]]
        return aggregate(batches, True, Decimal, **calls)

    alone = [row for key in values for row in rows(key)]
    assert [row["total"] for row in alone[:2]] == [Decimal("1.4"), Decimal(repr(0.1 + 0.2))]
    assert rows("abcd") == alone[:4]
    assert rows("abcde") == alone


def test_kept_decimals_of_format_1_add_up_with_new_ones():
    old = {"w": [0], "key": ["a"], "k0": ["a"], "n": [1], "a0": [Decimal("0.1")], "a1": [0]}
    new = [batch("a", Decimal("0.205"))]
    (row,) = aggregate(new, False, Decimal, [pa.table(old)], total="sum(v)", **ROWS_KEPT)
    assert row["total"] == Decimal("0.305")


@pytest.mark.parametrize("path", ["v", "o.v"])
async def test_each_event_of_a_backlog_is_computed_as_it_is_alone(tmp_path, path):
    values = [0.1, Decimal("0.1"), 0.1, Decimal("0.1"), "1", LONG, 2]
    stage = f"<derive name=\"r\">({path} * 3)::text || ' ' || ({path} / 3)::text</derive>"
    async with headrace.embed(tmp_path) as node:
        for value in values:
            events = pa.table({"v": [value]} if path == "v" else {"o": [{"v": value}]})
            node.engine.log["in"].append(EncodedBatch.of(tables.stamped(events, 0)))
        await node.streams.end("in")
        run = await node.submit(document(f'<pipeline from="in" to="out">{stage}</pipeline>'))
        await node.run(run["id"], wait_s=60)
        lines = b"".join([part async for part in node.streams.read("out")]).splitlines()
    found = [json.loads(line)["r"] for line in lines]
    double = f"{0.1 * 3} {0.1 / 3}"
    decimal = "0.3 0.033333333333333333"
    long = f"{LONG * 3} 4115226300411522.63"
    assert found == [double, decimal, double, decimal, f"3 {1 / 3}", long, f"6 {2 / 3}"]
