"""Makes the data directory of a release, which all later ones must open: `python tests/stored/make.py VERSION`.

It is run once for each, and test_stored.py goes on from where it stops.
"""

import asyncio
import json
import sys
from datetime import datetime
from pathlib import Path

import headrace
from headrace.api.tokens import Grant, Tokens
from headrace_engine.log import compaction

MADE = datetime.fromisoformat("2026-03-01T00:10Z").timestamp()
STREAMS = """<dscl name="streams"><streams><stream name="in" partitions="2" key="k"/>
  <cube name="c" from="in"><dimension levels="k"/><measure name="total">sum(v)</measure></cube></streams>
  <composition><parallel>
    <pipeline from="in" to="sums">
      <dedupe by="id"/><previous of="v" by="k" as="last"/><mine using="scale" of="v" by="k"/>
      <alert name="high" when="v > 5" by="k"/>
      <window time="t" size="1m" by="k" lateness="0s"><aggregate name="s">sum(v + coalesce(last, 0))</aggregate></window>
    </pipeline>
    <pipeline from="in" to="pairs">
      <join with="other" on="id" as="o"/><window time="t" gap="5m"><aggregate name="m">median(o.w)</aggregate></window>
    </pipeline>
  </parallel></composition></dscl>"""
SAGA = """<dscl name="saga"><variables><variable name="x"/></variables><composition><sequence>
  <invoke service="s" operation="book"><result variable="x"/>
    <compensation><invoke service="s" operation="undo"><parameter variable="x"/></invoke></compensation></invoke>
  <wait signal="go"/><fail message="no"/><exceptionHandler><compensate/><skip/></exceptionHandler>
</sequence></composition></dscl>"""
NIGHTLY = '<dscl name="nightly" schedule="0 3 * * *"><composition/></dscl>'


def lines(*events):
    return "".join(
        json.dumps({"id": n, "t": f"2026-03-01T00:{time}Z", "k": k, "v": v}) + "\n"
        for n, time, k, v in events
    ).encode()


async def make(folder):
    (service := headrace.Service("s")).operations.update(book=lambda: "seat 7", undo=lambda x: None)
    compaction.TAIL_ROWS = 3
    async with headrace.embed(folder, {"s": service}, now=lambda: MADE) as node:
        for name, text in ("streams", STREAMS), ("saga", SAGA), ("nightly", NIGHTLY):
            await node.apply(name, text)
        await node.streams.publish(
            "in", lines((1, "00:10", "a", 1), (2, "00:20", "b", 9), (3, "01:10", "a", 2))
        )
        await asyncio.sleep(1.5)
        await node.streams.publish("in", lines((4, "01:20", "a", 3)) + b"torn\n", key="once")
        await node.streams.publish("other", b'{"id": 1, "w": 4}\n')
        Tokens(await node.engine.place("tokens"), "").create(Grant(["read"], "reader"))
        await asyncio.sleep(1.5)


if __name__ == "__main__":
    asyncio.run(make(Path(__file__).with_name(sys.argv[1])))
