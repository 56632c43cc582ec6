"""The limit on the size of a variable."""

import pytest

from headrace_dscl import values
from headrace_dscl.errors import InvalidError
from support.world import open_node

DOUBLING = """<dscl name="d"><variables>
  <variable name="big"><value type="json">{start}</value></variable>
  <variable name="n"><value type="int">0</value></variable>
</variables><composition><loop while="n &lt; 30">
  <assign variable="big">{double}</assign><assign variable="n">n + 1</assign>
</loop></composition></dscl>"""


def test_a_value_may_have_64_mib_of_json_and_no_more():
    text = "x" * (64 * 2**20 - len('""'))
    assert values.conform(text, "string") is text
    with pytest.raises(InvalidError, match="over the limit of 64 MiB"):
        values.conform([text], "json")
    with pytest.raises(InvalidError, match="over the limit of 64 MiB"):
        values.conform(text + "x", "string")


@pytest.mark.parametrize(
    ("start", "double", "turns"), [('"x"', "big || big", 19), ("1", "[big, big]", 18)]
)
@pytest.mark.virtual_time
async def test_a_variable_that_keeps_doubling_fails_its_run(
    tmp_path, monkeypatch, start, double, turns
):
    monkeypatch.setattr(values, "VALUE_BYTES_MAX", 2**20)
    async with open_node(tmp_path, "2026-03-01T00:00Z") as node:
        await node.apply("d", DOUBLING.format(start=start, double=double))
        run = await node.run("d", 60)
    assert run["state"] == "failed"
    assert "cannot set 'big': it is over the limit of 1 MiB" in run["error"]["message"]
    assert run["variables"]["n"] == turns


@pytest.mark.virtual_time
async def test_a_larger_value_that_is_stored_already_still_loads(tmp_path, monkeypatch):
    text = DOUBLING.format(start='"x"', double="big || big").replace("30", "12")
    text = text.replace(
        "</loop>", '</loop><wait signal="go"/><assign variable="n">len(big)</assign>'
    )
    async with open_node(tmp_path, "2026-03-01T00:00Z") as node:
        await node.apply("d", text)
        await node.run("d", 5)
    monkeypatch.setattr(values, "VALUE_BYTES_MAX", 1000)
    async with open_node(tmp_path, "2026-03-01T00:01Z") as node:
        await node.signal("d", "go", None)
        assert (await node.run("d", 5))["variables"]["n"] == 4096
