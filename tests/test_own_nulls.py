"""What services, expressions and windows make of an event does not depend on its neighbours."""

import json

import pyarrow as pa
import pytest

from headrace_engine.rows import event_json, json_parsing, lines, null_padding, tables
from headrace_engine.streaming import replies
from headrace_engine.workflow.counters import RowCounts
from support.world import document

EVENTS = [
    {"id": 1, "o": {"a": 1}, "l": [{"p": 1}, {"q": None}]},
    {"id": 2, "x": None, "o": {"a": None, "b": {"c": None}}},
    {"id": 3, "x": "v", "p": {"z": None, "y": 2}, "l": [{"r": 2}]},
    {"id": 4, "o": {"b": {"d": 2}}, "p": {"w": 1}},
]
TIME = '<derive name="t">1700000000 + id</derive>'


@pytest.fixture(params=["together", "apart", "as JSON"])
def output_of(request, world, set_batch_bytes):
    """A function that runs stages on `EVENTS`, which are batched in one of three ways."""
    if request.param == "apart":
        set_batch_bytes(10)
    odd = [{"id": 0, "o": "text", "p": 1, "l": 2}] * (request.param == "as JSON")
    world.feed("in", [*EVENTS, *odd])

    def run(stages, crashes=()):
        text = document(f'<pipeline from="in" to="out"><filter where="id > 0"/>{stages}</pipeline>')
        world.run_crashing(text, crashes)
        return world.rows("out")

    return run


def test_a_computed_object_has_its_own_members(output_of):
    stages = """
        <derive name="either">coalesce(o, p)</derive>
        <derive name="chosen">case when id > 2 then p else o end</derive>
        <derive name="wrapped">{o: o, x: x}</derive>
        <derive name="both">[o, p]</derive>
        <derive name="item">l[-1]</derive>
        <derive name="written">case when id = 1 then {m: x} else {n: id} end</derive>
        <derive name="copy">either</derive>"""
    assert output_of(stages) == [
        e
        | {
            "either": e.get("o") or e["p"],
            "chosen": e["p"] if e["id"] > 2 else e["o"],
            "wrapped": {"o": e.get("o"), "x": e.get("x")},
            "both": [e.get("o"), e.get("p")],
            "item": e.get("l", [None])[-1],
            "written": {"m": None} if e["id"] == 1 else {"n": e["id"]},
            "copy": e.get("o") or e["p"],
        }
        for e in EVENTS
    ]


def test_a_computed_object_gains_no_members_from_another_branch(output_of):
    stages = """<condition>
        <when test="id = 1"><derive name="c">{m: id}</derive></when>
        <otherwise><derive name="c">{n: x}</derive></otherwise>
    </condition>"""
    expected = [{"m": 1}, {"n": None}, {"n": "v"}, {"n": None}]
    assert [row["c"] for row in output_of(stages)] == expected


@pytest.mark.parametrize("collects", [False, True])
def test_an_object_from_a_window_has_its_own_members(output_of, collects):
    cases = {
        "first(o order by id)": EVENTS[0]["o"],
        "arg_max(o, id) filter (where id = 2)": EVENTS[1]["o"],
        "arg_min(l, id)": EVENTS[0]["l"],
        "{v: arg_min(p, id), n: max(absent)}": {"v": EVENTS[2]["p"], "n": None},
        "max(absent)": None,
    }
    if collects:
        cases["list(o)"] = [e.get("o") for e in EVENTS]
        cases["list({v: coalesce(p, o)})"] = [{"v": e.get("p") or e["o"]} for e in EVENTS]
    aggregates = (f'<aggregate name="c{n}">{text}</aggregate>' for n, text in enumerate(cases))
    window = f'<window time="t" size="1h">{"".join(aggregates)}</window>'
    (row,) = output_of(TIME + window, [4])
    assert [row[f"c{n}"] for n in range(len(cases))] == list(cases.values())


def test_a_member_that_is_named_like_a_tag_is_kept(world):
    objects = [{"\N{SYMBOL FOR NULL}own nulls": ["a"], "b": None}, {"a": 1}]
    world.feed("in", [{"o": o} for o in objects] * 2)
    world.run(document('<pipeline from="in" to="out"><previous of="o" as="p"/></pipeline>'))
    assert [row["p"] for row in world.rows("out")[1:3]] == objects


def test_a_previous_object_and_a_looked_up_row_have_their_own_members(output_of, world):
    world.feed("twin", EVENTS[1:])
    rows = output_of('<previous of="o" as="before"/><lookup from="twin" on="id" as="r"/>')
    before = [None, EVENTS[0]["o"], EVENTS[1]["o"], EVENTS[1]["o"]]
    assert rows == [
        e | {"before": o, "r": e if e["id"] > 1 else None}
        for e, o in zip(EVENTS, before, strict=True)
    ]


@pytest.mark.parametrize("each", ["batch", "row"])
def test_a_service_gets_and_gives_only_a_rows_own_fields(output_of, world, each):
    def changed(row):
        return row | {"id": row["id"] * 10} | ({"note": None} if row["id"] == 3 else {})

    def answer(call):
        return changed(call.body) if each == "row" else list(map(changed, call.body["rows"]))

    world.serve("s", answer)
    attribute = ' each="row"' * (each == "row")
    assert output_of(f'<invoke service="s" operation="f"{attribute}/>') == [*map(changed, EVENTS)]
    assert [row for call in world.calls for row in call.body.get("rows", [call.body])] == EVENTS


def scaled(frame):
    return tables.with_column(frame, "v", pa.compute.multiply(frame["v"], 100))


FRAME_SERVICES = {
    "changes": (scaled, [0, 1, 2]),
    "reorders": (lambda frame: scaled(frame).take([2, 0, 1]), [2, 0, 1]),
    "drops": (lambda frame: scaled(frame).take([1, 2]), [1, 2]),
}


@pytest.mark.parametrize("kind", FRAME_SERVICES)
@pytest.mark.parametrize("form", ["frame", "list"])
def test_a_changed_row_keeps_its_explicit_nulls_and_gains_none(kind, form):
    events = [
        {"id": 1, "v": 1, "x": 5, "o": {"a": 1}},
        {"id": 2, "v": 2, "x": None, "o": {"b": None}},
        {"id": 3, "v": 3},
    ]
    text = "".join(json.dumps(event) + "\n" for event in events).encode()
    sent = tables.stamped(json_parsing.parse(lines.split(text)).tables[0], 0)
    service, order = FRAME_SERVICES[kind]
    expected = [events[index] | {"v": events[index]["v"] * 100} for index in order]
    reply = service(sent.select(tables.visible(sent))) if form == "frame" else expected
    stored = replies.RangeReply(0, 3, replies.pack_batch(reply, sent))
    rows = replies.join_batches(sent, [stored], RowCounts())
    assert event_json.records(rows) == expected
    assert null_padding.is_explicit_null(rows, "x").to_pylist() == [index == 1 for index in order]


@pytest.mark.parametrize("batch_bytes", [10, 10_000])
def test_the_columns_of_csv_do_not_depend_on_batching(world, set_batch_bytes, batch_bytes):
    set_batch_bytes(batch_bytes)
    world.feed("in", [{"id": 0, "gone": 1}, {"id": 1}, {"b": None, "id": 2}, {"id": 3, "a": 1}])
    stages = '<filter where="id > 0"/><derive name="y">id</derive><emit to="copy"/>'
    path = world.folder / "out.csv"
    world.run(
        document(f'<pipeline from="in" to="out">{stages}</pipeline>'), outputs=[f"copy={path}"]
    )
    assert path.read_text().splitlines()[0] == '"id","y","b","a"'
