"""The stored format does not follow the names in the code."""

import ast
import json
from pathlib import Path

import pytest

from headrace_dscl.network import fingerprint, layout_digest
from headrace_engine.storage import keys
from stored.records import modules, records
from support.world import compiled, document

HERE = Path(__file__).parent

MIGRATED = {"headrace_dscl.elements.document.Stream", "headrace_dscl.elements.document.Field"}
"""The released records that a migration turns into others. test_migrated_catalog.py reads them."""


def can_read(present, released):
    if (present["tag"], present["is_array"]) != (released["tag"], released["is_array"]):
        return False
    if not set(present["required"]) <= set(released["fields"]):
        return False
    if released["is_array"]:
        return present["fields"][: len(released["fields"])] == released["fields"]
    return set(released["fields"]) <= set(present["fields"])


@pytest.mark.parametrize("release", sorted(HERE.glob("*.records.json")), ids=lambda path: path.name)
def test_each_record_of_a_release_keeps_its_tag_and_its_fields(release):
    present = records()
    by_class = {record["class"]: [record] for record in present}
    unreadable = [
        released
        for released in json.loads(release.read_text())
        if released["class"] not in MIGRATED
        and not any(can_read(one, released) for one in by_class.get(released["class"], present))
    ]
    assert unreadable == []


def test_the_values_of_keys_are_pinned():
    """Add a new key to keys.json. To change or drop one that was released, write a migration."""
    groups = [
        group for group in vars(keys).values() if getattr(group, "__module__", "") == keys.__name__
    ]
    values = [value for group in groups for name, value in vars(group).items() if name.isupper()]
    assert sorted([*values, keys.PATH_SEPARATOR]) == json.loads((HERE / "keys.json").read_text())


def test_no_module_spells_out_a_key():
    def is_spelt(node):
        if not (isinstance(node, ast.Call) and node.args):
            return False
        function = getattr(node.func, "attr", getattr(node.func, "id", ""))
        if function in ("StateTree", "StateTable"):
            key = node.args[1]
        elif function in ("child", "load_tree", "drop") or (
            function in ("set", "put") and node.args[1:]
        ):
            key = node.args[0]
        else:
            return False
        return isinstance(key, ast.Constant) and isinstance(key.value, str)

    spelt = [
        f"{name}:{node.lineno}"
        for name, source in modules()
        for node in ast.walk(ast.parse(source))
        if is_spelt(node)
    ]
    assert spelt == []


STAGES = """<pipeline from="in">
  <invoke activityID="call" service="s" operation="o" each="row" labels="v=7">
    <parameter name="p" expr="cast(a.b as int) + 1.5"/><parameter name="q" value="it's"/></invoke>
  <join activityID="join" with="other" on="id=key" as="o" time="t" within="1h"/>
  <window activityID="window" time="t" size="1h" by="k">
    <aggregate name="n">count(distinct v) filter (where v > 0)</aggregate>
    <aggregate name="l">list(v order by t desc)</aggregate></window>
  <start activityID="start" workflow="w" key="lower(k)"/>
</pipeline>"""
DIGESTS_OF_0_1_0 = {
    "join": "955bcdc3b48e8c61930cbdb86717a856",
    "window": "297e529faad50f497a92c6dc897f4374",
    "start": "113d673cdc5d2431d79d3cb7d3a28d43",
    "call": "e5785b41be2a4613",
}


def test_digests_of_stages_are_those_of_format_1():
    steps = compiled(document(STAGES, more='<workflow name="w"><composition/></workflow>')).steps
    digests = {name: layout_digest(steps[name]) for name in ("join", "window", "start")}
    assert digests | {"call": fingerprint(steps["call"])} == DIGESTS_OF_0_1_0
