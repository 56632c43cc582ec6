"""Changing headers and declared encodings in followed files, messages and lookup tables."""

import os

import pytest

from headrace_dscl.declare import within
from headrace_dscl.elements.document import Stream
from headrace_engine.rows import jsonrows
from headrace_services.connectors.file_table import FileTable
from support.following import Clock, Source, tick
from support.world import compiled, document


def declaration(encoding):
    more = f'<streams><stream name="s" encoding="{encoding}"/></streams>'
    (stream,) = within(compiled(document("", more=more)).document, Stream)
    return stream


@pytest.fixture
async def source(tmp_path, monkeypatch):
    clock = Clock()
    monkeypatch.setattr("headrace_services.connectors.files.following.offsets.time", clock)
    (tmp_path / "logs").mkdir()
    source = Source(tmp_path, "logs", clock)
    await source.start()
    yield source
    await source.stop()


def append(path, data):
    with path.open("ab") as file:
        file.write(data)
    tick()


async def test_a_log_waits_at_an_ambiguous_row_until_a_later_one_settles_it(source, tmp_path):
    log = tmp_path / "logs/app.csv"
    append(log, b"k,n\na,1\nb,away\nc,2\n")
    await source.settle()
    assert [row["k"] for row in await source.rows()] == ["a"]
    assert "may be a header with new names" in source.error
    append(log, b"b,3\n")
    await source.settle()
    assert [row["n"] for row in await source.rows()] == [1, "away", 2, 3]


@pytest.mark.parametrize(
    ("encoding", "codec", "mark"),
    [("utf-8", "utf-8", ""), ("cp1252", "cp1252", ""), ("utf-16", "utf-16-be", "\ufeff")],
)
async def test_a_log_keeps_its_last_header_over_restarts_and_a_rotation(
    source, tmp_path, encoding, codec, mark
):
    source._context.stream_writer.declare(declaration(encoding))
    log = tmp_path / "logs/app.csv"
    for text in (f"{mark}n,é\n1,2\n", "x,y,ü\n", ",m/s,°C\n", "3,4,5\n6,", "7,8\n"):
        append(log, text.encode(codec))
        await source.settle()
        await source.stop()
    log.rename(tmp_path / "logs/app.csv.1")
    append(log, "9,10,11\n".encode(codec))
    await source.settle()
    rows = [{name: v for name, v in row.items() if v is not None} for row in await source.rows()]
    assert rows == [{"n": 1, "é": 2}, *({"x": n, "y": n + 1, "ü": n + 2} for n in (3, 6, 9))]
    assert (await source.rows("dead_letters"), source.gaps, source.error) == ([], [], "")


async def test_a_log_of_json_in_utf_16_is_followed_from_any_byte(source, tmp_path):
    source._context.stream_writer.declare(declaration("utf-16"))
    content = '{"s": "\u0a41\u4e00"}\r\n{"s": "😀"}\r\n'.encode("utf-16")
    for start in range(0, len(content), 7):
        append(tmp_path / "logs/app.jsonl", content[start : start + 7])
        await source.poll(2)
    assert await source.rows() == [{"s": "\u0a41\u4e00"}, {"s": "😀"}]
    assert (await source.rows("dead_letters"), source.gaps, source.error) == ([], [], "")


async def test_a_message_that_does_not_fit_the_codec_is_a_dead_letter(source):
    source._context.stream_writer.declare(declaration("cp1252"))
    await source._context.store([b'{"s": "\x80"}', b'{"s": "\x81"}'], lambda: None)
    assert await source.rows() == [{"s": "€"}]
    (letter,) = await source.rows("dead_letters")
    assert "encoding=" in letter["reason"]


def test_a_lookup_table_has_the_rows_of_each_header(tmp_path):
    path = tmp_path / "prices.csv"
    path.write_text("item,cost\né,1\ncost,item\n2,ü\n", "utf-16")
    os.utime(path, (0, 0))
    rows = FileTable("prices", path)(declaration("utf-16"))
    assert jsonrows.padded_records(rows) == [{"item": "é", "cost": 1}, {"item": "ü", "cost": 2}]
