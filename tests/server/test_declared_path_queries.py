"""Queries over a stream that declares a nested field."""

import json
from decimal import Decimal

import headrace
from headrace_engine.questions import Question
from support.world import document

STREAMS = '<streams><stream name="s"><field name="after.amt" type="decimal"/></stream></streams>'


async def ask(node, sql):
    parts = [part async for part in node.warehouse.answer(Question(sql), "json")]
    return json.loads(b"".join(parts), parse_float=Decimal)


async def test_a_nested_decimal_sums_exactly_and_adds_no_column(tmp_path):
    total = "select sum(after.amt) from s"
    async with headrace.embed(tmp_path) as node:
        await node.submit(document("", more=STREAMS))
        assert (await ask(node, total))["rows"] == [[None]]
        for after in "null", '{"amt":0.1}', "{}", '{"amt":0.2}':
            await node.streams.publish("s", f'{{"after":{after}}}'.encode())
        assert (await ask(node, total))["rows"] == [[Decimal("0.3")]]
        assert (await ask(node, "select * from s"))["columns"] == ["after"]
