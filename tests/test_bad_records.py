"""Bodies with very many bad records, and records that are nested too deeply."""

import json
import threading

import pyarrow as pa
import pytest

from headrace_engine.rows import json_nesting, lines, tables
from headrace_services.formats import arrow, cloudevents, delimited, jsonlines
from headrace_services.formats.byte_source import MemorySource
from headrace_services.formats.declared import Declared
from headrace_services.ingest import dead_letters, group_decoder
from headrace_services.ingest.bodies import ARROW_TYPES, CSV, JSON, LINES, messages_as_lines
from support.world import document, open_node

START = "2026-03-01T00:00Z"
TOO_DEEP = "nested more than 100 deep"


def declaring(field):
    return document("", more=f'<streams><stream name="s">{field}</stream></streams>')


async def events(node, stream):
    text = b"".join([part async for part in node.streams.read(stream)])
    return [json.loads(line) for line in text.splitlines()]


@pytest.mark.virtual_time
@pytest.mark.parametrize("media_type", [LINES, CSV, ARROW_TYPES[0]])
async def test_a_body_in_many_pieces_loses_nothing_and_numbers_its_dead_letters(
    tmp_path, monkeypatch, media_type
):
    monkeypatch.setattr(jsonlines, "PIECE_RECORDS_MAX", 70)
    monkeypatch.setattr(arrow, "PIECE_RECORDS_MAX", 70)
    monkeypatch.setattr(delimited, "_PIECE_LINES_MAX", 70)
    monkeypatch.setattr(dead_letters, "_BATCH_BYTES", 2000)
    rows = [{"n": n if n % 3 else -n, "note": "a\nb"} for n in range(1, 301)]
    body = {
        LINES: "".join(json.dumps(row) + "\n" for row in rows).encode(),
        CSV: ("n,note\n" + "".join(f'{max(row["n"], 0) or "x"},"a\nb"\n' for row in rows)).encode(),
        ARROW_TYPES[0]: tables.pack(pa.Table.from_pylist(rows)),
    }[media_type]
    async with open_node(tmp_path, START) as node:
        await node.apply("d", declaring('<field name="n" type="positiveInteger"/>'))
        receipt = await node.streams.publish("s", body, media_type)
        assert receipt == {"accepted": 200, "rejected": 100}
        assert await events(node, "s") == [row for row in rows if row["n"] > 0]
        letters = await events(node, "dead_letters")
    lines_each = 2 if media_type == CSV else 1
    assert [letter["reason"].partition(":")[0] for letter in letters] == [
        f"record {index * lines_each + 1}" for index in range(2, 300, 3)
    ]
    assert len({letter["id"] for letter in letters}) == 100


@pytest.mark.virtual_time
async def test_many_dead_letters_of_a_small_body_are_made_off_the_event_loop(tmp_path, monkeypatch):
    threads = set()
    make_table = dead_letters.dead_letters

    def noting_thread(*arguments):
        threads.add(threading.current_thread())
        return make_table(*arguments)

    monkeypatch.setattr(dead_letters, "dead_letters", noting_thread)
    async with open_node(tmp_path, START) as node:
        assert await node.streams.publish("s", b"x\n" * 2000) == {"accepted": 0, "rejected": 2000}
    assert threads
    assert threading.current_thread() not in threads


@pytest.mark.virtual_time
@pytest.mark.parametrize(("limit", "value"), [("REJECTS", 10), ("LETTER_BYTES", 4000)])
async def test_a_body_with_too_many_dead_letters_is_refused_whole(
    tmp_path, monkeypatch, limit, value
):
    monkeypatch.setattr(group_decoder, f"BODY_{limit}_MAX", value)
    async with open_node(tmp_path, START) as node:
        with pytest.raises(Exception, match="none of it is stored; one reason is: not JSON"):
            await node.streams.publish("s", b"{}\n" + b"x\n" * (11 if value == 10 else 50))
        assert (await events(node, "s"), await events(node, "dead_letters")) == ([], [])
        receipt = await node.streams.publish("s", b"{}\n" + b"x\n" * 10)
        assert receipt == {"accepted": 1, "rejected": 10}


def value(depth):
    return '[{"k":' * (depth // 2) + ("[1]" if depth % 2 else "1") + "}]" * (depth // 2)


def record(depth):
    return f'{{"v":{value(depth - 1)}}}'


def bodies(depth):
    """Return each way to publish a record of some depth."""
    quoted = value(depth - 1).replace('"', '""')
    event = f'{{"data":{record(depth)}}}'
    json_column = pa.array([value(depth - 1)], pa.json_())
    return [
        (record(depth).encode(), LINES),
        (record(depth).encode(), JSON),
        (f"[{record(depth)}]".encode(), JSON),
        (f'v\n"{quoted}"\n'.encode(), CSV),
        (tables.pack(pa.table({"v": json_column})), ARROW_TYPES[0]),
        (event.encode(), cloudevents.STRUCTURED),
        (f"[{event}]".encode(), cloudevents.BATCHED),
        (messages_as_lines([f"[{record(depth)}]".encode()], [], False), LINES),
        (cloudevents.binary_line({}, record(depth).encode()), LINES),
    ]


@pytest.mark.virtual_time
async def test_every_format_takes_a_record_at_the_limit_and_rejects_a_deeper_one(tmp_path):
    async with open_node(tmp_path, START) as node:
        await node.apply("d", declaring('<field name="v" type="json"/>'))
        for depth in 100, 101, 100_000:
            for body, media_type in bodies(depth):
                if media_type == CSV and depth == 100_000:
                    continue
                receipt = await node.streams.publish("s", body, media_type)
                assert receipt == {"accepted": depth == 100, "rejected": depth > 100}, media_type
        assert await events(node, "s") == [json.loads(record(100))] * 9
        assert all(TOO_DEEP in letter["reason"] for letter in await events(node, "dead_letters"))


def test_the_deepest_records_pass_a_pipeline_and_a_query_and_are_written_out(server):
    server.submit(
        document('<pipeline from="s" to="out"><filter where="v is not null"/></pipeline>')
    )
    deep = [json.loads(text) for text in (value(99), "[" * 99 + "1" + "]" * 99)]
    typed = json.loads("[" * 30 + "1.5" + "]" * 30)
    receipt = server.publish("s", [*[{"v": 1}] * 1100, {"v": deep[0]}, record(101)])
    assert receipt == {"accepted": 1101, "rejected": 1}
    for each in deep:
        server.publish("s", [{"v": each}])
    body = tables.pack(pa.table({"v": [typed]}))
    server.ok("POST", "/v1/streams/s/events", body, Content_Type=ARROW_TYPES[0])
    expected = [1] * 1100 + [deep[0], *deep, typed]
    assert [event["v"] for event in server.events("out", len(expected))] == expected
    rows = server.ok("POST", "/v1/query", {"sql": "select v from s"})["rows"]
    assert sorted(map(json.dumps, rows)) == sorted(json.dumps([each]) for each in expected)


@pytest.mark.parametrize("depth", [100, 101])
@pytest.mark.parametrize("is_skimmed", [False, True])
def test_a_field_that_no_pipeline_uses_has_the_same_limit(depth, is_skimmed):
    usual = json.dumps({f"field{n}": n for n in range(40)}) + "\n"
    text = (usual * 20 + '{"k":' * depth + "1" + "}" * depth + "\n").encode()
    reader = jsonlines.JsonLines(MemorySource(b"", ""), Declared())
    (piece,) = reader.pieces(text)
    if is_skimmed:
        decoded, _ = reader.skim(piece, {}, 0, frozenset(["field1"]), 1)
    else:
        decoded = reader.decode(piece, {}, 0)
    assert [reject.line for reject in decoded.rejects] == [20] * (depth - 100)


def test_only_brackets_outside_strings_count_and_a_torn_line_affects_no_other():
    texts = [
        json.dumps({"a": "[" * 200}),
        json.dumps({"a": '\\"' + "{" * 200}),
        json.dumps({"a": [[n] for n in range(200)]}),
        '{"a":[' + "[]," * 200 + '"torn',
        '{"a":"\\\\","b":' + value(100) + "}",
        record(100),
    ]
    assert json_nesting.too_deep(lines.split("\n".join([*texts, ""]).encode())) == [4]
