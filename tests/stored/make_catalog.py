"""Makes a release's store in which several documents have declared streams, views and connectors.

Run it once, with that release installed: `python tests/stored/make_catalog.py VERSION`.
test_migrated_catalog.py goes on from there.
"""

import asyncio
import sys
import tempfile
from datetime import datetime
from pathlib import Path

import headrace

MADE = datetime.fromisoformat("2026-03-01T00:00Z").timestamp()
APPLIED = {
    "long": """<dscl name="long"><streams>
      <stream name="in" retain="20s" source="a" decimal=","><field name="n" type="int"/></stream>
      <view name="v">select 1 as one</view>
      <cube name="c" from="in"><measure name="total">sum(n)</measure></cube>
    </streams><composition/></dscl>""",
    "reader": """<dscl name="reader" schedule="30 2 1 1 *"><composition>
      <pipeline from="empty" until="caught-up"/></composition></dscl>""",
}
NEXT = """<dscl name="next"><composition>
  <pipeline from="in" to="out" start="last-run" until="caught-up"/></composition></dscl>"""
SHORT = """<dscl name="short"><streams>
  <stream name="in" retain="2s"/><view name="v">select 2 as two</view>
</streams><composition/></dscl>"""
UNNAMED = '<dscl><streams><stream name="other" source="b"/></streams><composition/></dscl>'


async def make(data, scratch):
    config = scratch / "headrace.toml"
    config.write_text('connectors.a.url = "a.jsonl"\nconnectors.b.url = "b.jsonl"')
    async with headrace.embed(data, None, headrace.Settings(config), now=lambda: MADE) as node:
        for text in SHORT, UNNAMED:
            await node.submit(text, wait_s=10)
        for name, text in APPLIED.items():
            await node.apply(name, text)
        await node.streams.publish("in", b'{"n": 0}\n')
        await node.submit(NEXT, wait_s=10)
        await node.streams.publish("in", b'{"n": 1}\n')


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        asyncio.run(
            make(Path(__file__).with_name(f"{sys.argv[1]}-catalog") / "data", Path(scratch))
        )
