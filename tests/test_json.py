"""A JSON record means the same whatever is beside it, and however much of it is parsed."""

import asyncio
import json
import random

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from headrace_engine.log import compaction
from headrace_engine.questions import Question
from headrace_engine.rows import json_parsing, json_skimming, jsonrows, lines, null_padding, tables
from support.faults import skim_early
from support.world import World, assert_keys_name_bodies, document, open_node

COPY = '<pipeline from="in" to="out"/>'
FILLER = {f"f{n}": n for n in range(40)}
"""With these fields, a pipeline uses so few of an event's that the others are left unparsed."""


@pytest.fixture(autouse=True)
def skim_small_chunks(monkeypatch):
    skim_early(monkeypatch)


def present(value):
    """A field that is NULL is the same as one that is absent."""
    if isinstance(value, dict):
        return {name: present(inner) for name, inner in value.items() if inner is not None}
    return [present(inner) for inner in value] if isinstance(value, list) else value


def ran(world, content, pipeline=COPY, name="in.jsonl", streams=""):
    world.feed("in", content, name)
    run = world.run(document(pipeline, more=f"<streams>{streams}</streams>"))
    assert run["state"] == "finished", world.job.file_error
    return present(world.rows("out")), world.rows("dead_letters")


def test_a_field_whose_type_drifts_loses_no_event(world):
    values = [0, 0.5, 2**53 + 1, "warm", "2026-03-01", True, {}, [1, "a"], {"a": 1}, 2**70]
    rows, dead = ran(world, [{"v": value} for value in values])
    assert (json.dumps([row["v"] for row in rows]), dead) == (json.dumps(values), [])


def test_what_is_no_record_is_a_dead_letter_with_its_bytes(world):
    bad = [
        b'{"n": ',
        b"[1]",
        b"null",
        b'{"n": {"n": 1}',
        b'{"n": 1} {"n": 2}',
        b'{"s": "\\ud800"}',
        b'{"s": "\xff"}',
        b"[" * 10**5,
        b'{"\\u0000arrived": 1}',
        json.dumps(dict.fromkeys(range(4097), 0)).encode(),
    ]
    rows, dead = ran(world, b"\n".join([b'{"n": 0.5}', *bad, b"", b' {"n": 2} \r', b"{}"]))
    assert rows == [{"n": 0.5}, {"n": 2}, {}]
    assert [letter["record"] for letter in dead] == [line.decode(errors="replace") for line in bad]
    assert [letter["reason"].split(":")[0] for letter in dead] == [
        f"line {n}" for n in range(2, 12)
    ]
    assert dead[6]["record_base64"] == "eyJzIjogIv8ifQ=="


def test_what_python_and_people_write_beyond_json_is_read(world):
    content = b'{"a": NaN, "b": -Infinity, "c": [1, 2,], "d": "NaN, ]",}\n'
    derived = '<derive name="b">b &lt; -1e308</derive>'
    rows, dead = ran(world, content, f'<pipeline from="in" to="out">{derived}</pipeline>')
    assert (rows, dead) == ([{"b": True, "c": [1, 2], "d": "NaN, ]"}], [])


def test_torn_lines_among_many_keep_their_numbers(world):
    rows, dead = ran(world, [{"i": i} if i % 97 else "{" * (i % 2) for i in range(100_000)])
    assert [row["i"] for row in rows] == [i for i in range(100_000) if i % 97]
    assert [letter["reason"].split(":")[0] for letter in dead] == [
        f"line {i + 1}" for i in range(97, 100_000, 194)
    ]


def test_a_torn_first_line_does_not_make_csv_of_json_lines(world):
    rows, dead = ran(world, ["torn", {"a": 1}], name="in")
    assert (rows, len(dead)) == ([{"a": 1}], 1)


def test_a_field_first_seen_late_is_kept(world):
    rows, _ = ran(world, [{"i": i} for i in range(150_000)] + [{"i": 0.5, "new": {"a": [1]}}])
    assert (len(rows), rows[0], rows[-1]) == (150_001, {"i": 0}, {"i": 0.5, "new": {"a": [1]}})


def test_a_wide_event_and_fields_whose_names_are_data_widen_no_other_event(world):
    wide = dict.fromkeys(map(str, range(4000)), 1)
    records = [{"t": 1}, wide, *[{"t": 2}] * 500, *({f"k{n}": n} for n in range(5000))]
    assert ran(world, records) == (records, [])
    widths = sorted(len(row) for row in world.rows("out"))
    assert widths[-2] <= 256


scalars = (
    st.none()
    | st.booleans()
    | st.integers(-5, 5)
    | st.sampled_from([0.5, 2**53 + 1, 2**70, "x", "", "7", "é\n\"'"])
)
nested = st.recursive(
    scalars,
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(["a", "A", "b'", ""]), inner, max_size=2)
    ),
    max_leaves=4,
)
records = st.lists(
    st.dictionaries(st.sampled_from(["x", "X", 'y "z']), nested, max_size=3),
    min_size=1,
    max_size=12,
)


@settings(max_examples=60)
@given(records, st.integers(1, 120))
def test_any_records_are_kept_unchanged_however_the_file_is_cut(
    tmp_path, set_batch_bytes, records, size
):
    set_batch_bytes(size)
    assert ran(World(tmp_path), records) == (present(records), [])


TOKENS = [
    *("0", "-0", "7", "1.10", "1e2", "-0.0", "9007199254740993", "18446744073709551616", "1e999"),
    *('"a"', '"7"', '""', '"\\u00e9\\n"', '"é"', "true", "null", "{}", "[]", '{"a":1}', "[1,2.5]"),
    *("NaN", "nan", "-inf", "Infinity", "[1,]", '{"a":NaN , }', "9" * 4400),
    *("", "01", "+1", "1.", "[,]", "'a'", '"\\ud800"', '"\\udc00"', '"\t"', "tru", "Nano", "1 2"),
]


@settings(max_examples=400)
@given(
    st.lists(st.sampled_from(TOKENS), min_size=1, max_size=3).flatmap(
        lambda tokens: st.lists(
            st.lists(st.sampled_from(tokens), min_size=3, max_size=3), min_size=1, max_size=4
        )
    ),
    st.sampled_from(['"a":{},"b":{},"c":{}', '"a":{},"c":{},"a":{}', '"b":{}, "a":{},"c":{},']),
)
def test_the_fast_parsers_agree_with_the_reference(monkeypatch, rows, form):
    monkeypatch.setattr(json_parsing, "_FIRST_BLOCK_BYTES", 1)
    monkeypatch.setattr(json_skimming, "_BLOCK_LINES", 2)
    written = [("{" + form.format(*row) + "}\n").encode() for row in rows]
    expected = {}
    for index, line in enumerate(written):
        try:
            expected[index] = json_parsing.parse_object(line)
        except json_parsing.InvalidError:
            continue
    texts = lines.split(b"".join(written))

    parsed = json_parsing.parse(texts)
    assert {*range(len(rows))} - parsed.reasons.keys() == expected.keys()
    skimmed = json_skimming.parse_fields(texts, ["a", "b"])
    assert skimmed is None or not parsed.reasons
    for name in "ab":
        values = [record.get(name) for record in expected.values()]
        if any(value is not None for value in values):
            right = type_and_values(tables.column_of(values))
            assert type_and_values(parsed.tables[0][name]) == right
            assert skimmed is None or type_and_values(skimmed[name]) == right


ALMOST_SCALARS = [
    *(
        "-",
        "-01",
        "00",
        "0x1F",
        ".5",
        "-.5",
        "1.e3",
        "1e",
        "0e1",
        "0.5",
        "-0.5E+1",
        "1_0",
        " 1",
        "1 ",
    ),
    *('"', '"a""b"', '"a" ', '"a":1', '"a\\"', '"\\":"', '": "', "false", "truer", "nul", "nulls"),
    *('1,"v":2', '1,"v" :2', "1}", "{", "[" * 16 + "]" * 16, '"\udcff"'),
]
LAYOUTS = [
    '{"a":%s,"b":%s}\n',
    '{"a": %s, "b": %s}\r\n',
    '{"b":%s,"a":%s}\n',
    '{"a":%s,"c":%s}\n',
    '{"a":{"x":%s},"b":%s}\n',
    '{"a":{"x":%s,"b":%s}}\n',
    '{"a":%s,"b":%s,"c":1}\n',
    '{"a":%s,"b":0,"v":%s}\n',
    '{"a":[%s,%s]}\n',
    '{"a\\":0":%s,":é":%s}\n',
]


def test_lines_that_are_cut_by_their_layout_read_as_the_reference_reads_them(monkeypatch):
    monkeypatch.setattr(json_parsing, "_LAYOUT_FROM_LINES", 1)
    draw = random.Random(1)
    for _ in range(1200):
        tokens = [draw.choice(TOKENS[:19]), *draw.sample(TOKENS + ALMOST_SCALARS, 2)]
        layouts = draw.choices(LAYOUTS, k=3)
        written = [
            draw.choices(layouts, [8, 1, 1])[0] % tuple(draw.choices(tokens, [8, 2, 1], k=2))
            for _ in range(draw.randint(1, 6))
        ]
        texts = lines.split("".join(written).encode(errors="surrogateescape"))
        expected, reasons = [], set()
        for index, line in enumerate(texts.to_pylist()):
            try:
                expected.append(json_parsing.parse_object(line))
            except json_parsing.InvalidError:
                reasons.add(index)

        parsed = json_parsing.parse(texts)
        assert parsed.reasons.keys() == reasons, written
        if expected:
            right = tables.table_of(expected, 0).drop_columns(tables.ARRIVED)
            (table,) = parsed.tables
            assert null_padding.unmarked(table).schema == right.schema, written
            assert present(jsonrows.padded_records(table)) == present(
                jsonrows.padded_records(right)
            ), written


def test_a_line_with_a_key_too_many_is_not_made_up_for_by_one_with_too_few(world):
    usual = [{"a": n, "b": n} for n in range(600)]
    events = [*usual, {"a": 1, "b": 2, "v": 3}, {"a": 4}, *usual]
    assert ran(world, events) == (events, [])


@pytest.mark.parametrize("value", ["1,", "1 , ", "null,", '"x",'])
def test_a_doubled_comma_is_refused_among_many_lines_as_among_few(value):
    for count in (1, 1100):
        written = '{"a":1,"b":2}\n' * count + f'{{"a":{value},"b":2}}\n'
        assert json_parsing.parse(lines.split(written.encode())).reasons.keys() == {count}


def type_and_values(values):
    return values.type, present(jsonrows.padded_records(pa.table({"v": values})))


def test_a_pipeline_that_uses_few_fields_gives_whole_dead_letters(world, set_batch_bytes):
    set_batch_bytes(2000)
    events = [{"v": "bad" if i % 9 == 0 else i, "id": i} | FILLER for i in range(60)]
    stages = '<derive name="w">v * 2</derive><select columns="w"/>'
    world.feed("in", events)
    world.run_crashing(document(f'<pipeline from="in" to="out">{stages}</pipeline>'), [5] * 6)
    assert world.rows("out") == [{"w": i * 2} for i in range(60) if i % 9]
    assert [letter["record"] for letter in world.rows("dead_letters")] == events[::9]


def test_a_name_keeps_its_column_where_only_its_twin_is_present(world, set_batch_bytes):
    set_batch_bytes(10)
    events = [{"t": 55, "T": 1} | FILLER, {"T": 2} | FILLER, {"t": 56, "Other": 3} | FILLER]
    pipeline = '<pipeline from="in" to="out"><select columns="t other"/></pipeline>'
    assert ran(world, events, pipeline)[0] == [{"t": 55}, {}, {"t": 56, "other": 3}]


@pytest.mark.parametrize("size", [10, 1500, 2**20])
def test_a_name_means_its_twin_until_it_has_had_a_value(world, set_batch_bytes, size):
    set_batch_bytes(size)
    events = [event | FILLER for event in [*[{"V": 1}] * 9, {"v": 20}, {"V": 300}]]
    window = '<window size="1d"><aggregate name="s">sum(v)</aggregate></window>'
    world.feed("in", events)
    world.run_crashing(document(f'<pipeline from="in" to="out">{window}</pipeline>'), [4] * 4)
    assert [row["s"] for row in world.rows("out")] == [29]


def test_a_byte_that_is_not_utf_8_in_an_unused_field_is_one_dead_letter(world, set_batch_bytes):
    set_batch_bytes(1000)
    records = [json.dumps({"i": i, "s": "cafe"} | FILLER).encode() for i in range(40)]
    records[30] = records[30].replace(b"cafe", b"caf\xe9")
    pipeline = '<pipeline from="in" to="out"><select columns="i"/></pipeline>'
    rows, (letter,) = ran(world, b"\n".join(records), pipeline)
    assert ([row["i"] for row in rows], letter["reason"][:23]) == (
        [i for i in range(40) if i != 30],
        "line 31: not UTF-8 text",
    )


def test_a_service_gets_no_field_from_an_earlier_batch(world, set_batch_bytes):
    set_batch_bytes(10)
    world.serve("s", lambda call: [{"has": "note" in row} for row in call.body["rows"]])
    world.feed("in", [{"i": 0}, {"i": 1, "note": "x"}, *({"i": i} for i in range(2, 12))])
    pipeline = '<pipeline from="in" to="out"><invoke service="s" operation="f"/></pipeline>'
    world.run_crashing(document(pipeline), [4] * 8)
    assert [row["has"] for row in world.rows("out")] == [False, True] + [False] * 10
    assert_keys_name_bodies(world.calls)


async def read(node, stream):
    return b"".join([part async for part in node.streams.read(stream)])


async def test_unparsed_fields_read_the_same_after_a_declaration_a_restart_and_compaction(
    tmp_path, monkeypatch
):
    def declaring(fields):
        return document(
            '<pipeline from="in" to="out"><select columns="id"/></pipeline>',
            more=f'<streams><stream name="in">{fields}</stream></streams>',
        ).encode()

    events = [{"zip": 7, "id": i, "note": [i, "x"][i % 2]} | FILLER for i in range(50)]
    body = "".join(json.dumps(event) + "\n" for event in events).encode()
    async with open_node(tmp_path, "2026-03-01") as node:
        await node.apply("d", declaring('<field name="zip" type="string"/>'))
        await node.streams.publish("in", body)
        async with asyncio.timeout(20):
            while not await read(node, "out"):
                await asyncio.sleep(0.01)
        receipt = await node.streams.publish("in", body + b'{"id": 1, "f0": }\n{"id"\n' + body)
        assert (receipt["accepted"], receipt["rejected"]) == (100, 2)
        await node.streams.publish("in", body)
        await node.apply(
            "d", declaring('<field name="zip" type="int"/><field name="note" type="int"/>')
        )
        before = await read(node, "in")
    assert [json.loads(line) for line in before.splitlines()] == [
        event | {"zip": "7"} for event in events * 4
    ]
    stored = b"".join(file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())
    assert b"json text" in stored, "no batch was left unparsed"

    async with open_node(tmp_path, "2026-03-02") as node:
        assert await read(node, "in") == before
    monkeypatch.setattr(compaction, "TAIL_ROWS", 1)
    async with open_node(tmp_path, "2026-03-03") as node:
        answer = node.warehouse.answer(Question('select sum(f39) as s from "in"'), "jsonl")
        assert json.loads(b"".join([part async for part in answer])) == {"s": 39 * 200}
        assert list(tmp_path.rglob("*.parquet"))
        assert await read(node, "in") == before
