"""An event is written with the fields that it has, whichever events share its batch."""

import asyncio
import json
import random

import pytest

import headrace
from headrace.node import past_alerts
from headrace_engine.log import batches, compaction
from headrace_engine.rows import event_json, json_parsing, lines, null_padding, tables
from headrace_services.formats import writers
from headrace_services.formats.byte_source import MemorySource
from headrace_services.formats.declared import Declared
from headrace_services.formats.jsonlines import JsonLines
from support.world import document, open_node

EVENTS = [
    {"id": 1, "t": 20, "o": {"a": 1}, "l": [{"p": 1}, {"q": None}]},
    {"id": 2, "t": 20.5, "x": None, "o": {"a": None, "b": 2.5}},
    {"id": 3, "x": "null", "o": None, "l": []},
    {"id": 4, "o": {"b": 2}},
    {"id": 5},
]


@pytest.fixture(autouse=True)
def parse_hundreds_of_lines_by_layout(monkeypatch):
    monkeypatch.setattr(json_parsing, "_LAYOUT_FROM_LINES", 100)


def text_of(events):
    return "".join(json.dumps(event) + "\n" for event in events).encode()


def parsed(events):
    return json_parsing.parse(lines.split(text_of(events))).tables


def spelt(events):
    """Unlike the events themselves, these tell 20 from 20.0."""
    return [json.dumps(event, sort_keys=True) for event in events]


def written(*parts):
    text = b"".join(map(event_json.json_lines, parts))
    return spelt(map(json.loads, text.splitlines()))


def some_value(rng, depth):
    kind = rng.randrange(6 if depth else 4)
    if kind == 4:
        return [some_value(rng, depth - 1) for _ in range(rng.randrange(3))]
    if kind == 5:
        return some_object(rng, depth - 1)
    return [None, 7, 0.5, '":null,1.0'][kind]


def some_object(rng, depth):
    return {name: some_value(rng, depth) for name in rng.sample('abA"', rng.randrange(4))}


@pytest.mark.parametrize("seed", range(12))
def test_any_events_are_written_as_they_came_however_they_are_joined(seed):
    rng = random.Random(seed)
    kinds = [{"id": 0} | some_object(rng, 2) for _ in range(rng.choice([2, 4, 20]))]
    if seed % 2:
        kinds = rng.sample(EVENTS, 3)
    # Many lines like the first are parsed by their layout, and many rows are written by SQL.
    events = [kinds[0], *rng.choices(kinds, [len(kinds)] + [1] * (len(kinds) - 1), k=299)]
    assert written(*parsed(events)) == spelt(events)
    assert written(*parsed(events[:9])) == spelt(events[:9])
    groups = [[kind] for kind in kinds] + [events[:150], events[150:]]
    joined = null_padding.concat_events(table for group in groups for table in parsed(group))
    assert written(joined) == spelt(kinds + events)


def test_objects_within_lines_of_one_layout_keep_their_members():
    events = [{"l": [{"p": 1}], "o": None}, {"l": [{"q": None}], "o": {"a": 1}}] * 150
    events.append({"l": [], "o": {"b": 2}})
    assert written(*parsed(events)) == spelt(events)


def test_events_with_the_same_fields_need_no_marks():
    for event in {"a": 1, "o": {"b": 2}}, {"a": None, "o": {"b": None}}:
        (table,) = parsed([event] * 300)
        assert table.column_names == ["a", "o"]


@pytest.mark.parametrize("count", [1, 300])
def test_infinity_and_nan_are_written_as_null(count):
    text = b'{"a":Infinity}\n{"a":NaN}\n{"b":1}\n' * count
    (table,) = json_parsing.parse(lines.split(text)).tables
    assert written(table) == spelt([{"a": None}, {"a": None}, {"b": 1}] * count)


async def test_the_api_gives_the_same_before_and_after_compaction(tmp_path, monkeypatch):
    monkeypatch.setattr(compaction, "TAIL_ROWS", 1)
    monkeypatch.setattr("headrace_engine.log.cache._APPENDED_BYTES", 0)
    streams = '<streams><stream name="s"><field name="m.n" type="decimal"/></stream></streams>'
    groups = [EVENTS[:2], EVENTS[2:4], EVENTS[4:], [{"m": {"n": 0.1}}, {"m": "gone"}]]
    async with headrace.embed(tmp_path) as node:

        async def read():
            text = b"".join([part async for part in node.streams.read("s")])
            return spelt(map(json.loads, text.splitlines()))

        await node.submit(document("", more=streams))
        for group in groups:
            await node.streams.publish("s", text_of(group))
        before = await read()
        await node.engine.compactor.compact_if_due("s")
        assert node.engine.log.segments.end("s") == len(before)
        assert await read() == before == spelt(event for group in groups for event in group)


def test_a_table_without_marks_is_written_with_all_its_nulls():
    """Release 0.1.0 stored such tables, and CSV and Parquet give them."""
    assert written(tables.table_of([{"a": 1}, {"b": 2}], 0)) == spelt(
        [{"a": 1, "b": None}, {"a": None, "b": 2}]
    )


def test_an_object_in_a_cell_has_its_own_members():
    (table,) = parsed([{"o": {"a": 1}}, {"o": {"b": None}}, {"n": 1}])
    assert writers.encode(table, ".csv").splitlines()[1:] == [
        b'"{""a"":1}",',
        b'"{""b"":null}",',
        b",1",
    ]


def member(event, name):
    return (event.get("o") or {}).get(name)


STAGES = {
    '<filter where="id > 0 or t > 0"/>': lambda event: event,
    '<dedupe by="id" within="1h"/>': lambda event: event,
    '<derive name="x">t * 2</derive>': lambda e: e | {"x": {1: 40, 2: 41}.get(e["id"])},
    '<derive name="c">o</derive>': lambda e: e | {"c": e.get("o")},
    '<derive name="c">{a: o.a}</derive>': lambda e: e | {"c": {"a": member(e, "a")}},
    '<select columns="x o o.b"/>': lambda e: {
        "x": e.get("x"),
        "o": e.get("o"),
        "o.b": member(e, "b"),
    },
    """<condition><when test="id = 1"><derive name="y">1</derive></when></condition>""": lambda e: (
        e | {"y": 1} if e["id"] == 1 else e
    ),
    '<invoke service="s" operation="f" each="row"/>': lambda e: e | {"reply": None},
    '<join with="twin" on="id" as="r"/>': lambda e: e | {"r": e},
    '<join with="twin" on="id" as="o"/>': lambda e: e | {"o": e},
}


@pytest.mark.parametrize("stage", STAGES)
def test_a_pipeline_passes_on_the_fields_that_an_event_has(world, stage):
    world.serve("s", lambda call: {"reply": None})
    world.feed("in", EVENTS)
    if "twin" in stage:
        world.feed("twin", EVENTS)
    world.run(document(f'<pipeline from="in" to="out">{stage}</pipeline>'))
    assert spelt(world.rows("out")) == spelt(map(STAGES[stage], EVENTS))


@pytest.mark.parametrize("beside", [[], [{"l": "no list"}]])
def test_an_unnested_item_has_its_own_members(world, beside):
    items = [{"p": 1}, {"q": None, "m": [{"a": None}, {"b": 1}]}, None, {"q": 2}]
    events = [{"l": items[:3], "x": None}, {"l": items[3:]}]
    world.feed("in", events + beside)
    pipelines = """<parallel>
        <pipeline from="in" to="kept"><unnest column="l" as="e"/></pipeline>
        <pipeline from="in" to="replaced"><unnest column="l"/></pipeline>
    </parallel>"""
    world.run(document(pipelines))
    for stream, name in ("kept", "e"), ("replaced", "l"):
        expected = [event | {name: item} for event in events for item in event["l"]]
        assert spelt(world.rows(stream)) == spelt(expected)


@pytest.mark.parametrize(
    "answer",
    [
        lambda rows: rows,
        lambda rows: rows[::-1],
        lambda rows: [row | {"reply": None} for row in rows[1:]],
    ],
)
def test_a_row_that_a_batch_service_leaves_unchanged_keeps_its_fields(world, answer):
    world.serve("s", lambda call: answer(call.body["rows"]))
    world.feed("in", EVENTS)
    stage = '<invoke service="s" operation="f"/>'
    world.run(document(f'<pipeline from="in" to="out">{stage}</pipeline>'))
    assert spelt(world.rows("out")) == spelt(answer(EVENTS))


@pytest.mark.parametrize(
    "stage",
    [
        "<filter where=\"(id || 'x')::int > 0\"/>",
        '<window time="id" size="1h"><aggregate name="s">sum(id || \'x\')</aggregate></window>',
    ],
)
def test_a_dead_letter_has_its_event_as_it_came(world, stage):
    world.feed("in", EVENTS)
    world.run(document(f'<pipeline from="in" to="out">{stage}</pipeline>'))
    assert spelt(letter["record"] for letter in world.rows("dead_letters")) == spelt(EVENTS)


async def rows_of(node, stream):
    await asyncio.sleep(1)  # In virtual time, this lets all work finish.
    text = b"".join([part async for part in node.streams.read(stream)])
    return [json.loads(line) for line in text.splitlines()]


@pytest.mark.virtual_time
async def test_an_alert_shows_its_event_as_it_came(tmp_path):
    rule = '<alert name="a" when="id > 0" by="id"/>'
    async with open_node(tmp_path, "2026-03-01T00:00Z") as node:
        await node.submit(document(f'<pipeline from="in">{rule}</pipeline>'))
        await node.streams.publish("in", text_of(EVENTS))
        stored = await rows_of(node, "alerts")
        firing = node.alerts.listing(None, 9)["alerts"][::-1]
        past = [(await past_alerts.find(node.engine, alert["id"])).alert for alert in stored]
    assert spelt(alert["row"] for alert in stored) == spelt(EVENTS)
    assert spelt(json.loads(bytes(alert["row"])) for alert in firing) == spelt(EVENTS)
    assert [alert["row"] for alert in past] == EVENTS


@pytest.mark.virtual_time
async def test_a_replayed_dead_letter_adds_no_field_to_the_events_beside_it(tmp_path):
    stage = '<filter where="v::int > 0"/>'
    async with open_node(tmp_path, "2026-03-01T00:00Z") as node:
        text = document(f'<pipeline from="in" to="out">{stage}</pipeline>')
        run = await node.submit(text)
        await node.streams.publish("in", text_of([{"v": "x", "note": 1}]))
        await asyncio.sleep(1)
        await node.command(run["id"], "stop")
        await asyncio.sleep(1)
        assert await node.streams.dead_letters.replay(None, None, ()) == (1, 0)
        await node.streams.publish("in", text_of([{"v": 1}]))
        await node.command(run["id"], "resume")
        assert await rows_of(node, "out") == [{"v": 1}]


def test_a_service_gets_each_rows_own_fields_and_whole_numbers(world):
    world.serve("s", lambda call: call.body["rows"])
    world.feed("in", [{"t": 20}, {"t": 20.5, "x": 1}])
    world.run(document('<pipeline from="in"><invoke service="s" operation="f"/></pipeline>'))
    (call,) = world.calls
    assert spelt(call.body["rows"]) == spelt([{"t": 20}, {"t": 20.5, "x": 1}])


def test_a_batch_that_is_stored_as_text_reads_the_same():
    reader = JsonLines(MemorySource(b"", ""), Declared(types={"x": "string"}))
    _, skimmed = reader.skim(text_of(EVENTS * 30), {}, 0, frozenset({"id", "o"}), 99)
    batch = batches.EncodedBatch.of_json(skimmed, compress=False)
    expected = [{"x": None} | event for event in EVENTS * 30]
    assert written(*batches.tables_of(batch.data)) == spelt(expected)
    assert written(batch.table) == spelt(
        {name: event[name] for name in event.keys() & {"id", "o", "x"}} for event in expected
    )
