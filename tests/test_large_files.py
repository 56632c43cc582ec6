"""Inputs that must be read whole take bounded memory, and give what a small one would."""

import gzip
import io
import random
import tracemalloc

import pyarrow as pa
import pyarrow.parquet
import pytest

from headrace_services.formats import byte_source, cloudevents, json_array_lines, jsonlines, spool
from headrace_services.formats.byte_source import ByteSource
from headrace_services.formats.declared import Declared
from headrace_services.formats.reading import reader_for
from headrace_services.formats.records import InputError
from support.reading import read

ITEMS = [
    *(b'{"a": NaN, "s": "],[{\\"\\\\"}', b'{"l": [1,\n{"b": 2,},]}', b'"\\\\\\", \xc3\xa9"'),
    *(b"[[],[]]", b"1", b'{"a": oops}', b'""'),
]


def outcome(text):
    try:
        return b"".join(json_array_lines.as_lines([text]))
    except ValueError:
        return None


def test_an_array_gives_the_same_lines_wherever_its_blocks_end(monkeypatch):
    draw = random.Random(1)
    texts = [b"[ ]", b"[,]", b"[1,,2]", b"[{}}", b'["x\ny"]', b"[1] 2", b"[1]]", b"[1,", b'["]']
    for _ in range(60):
        items = b"".join(draw.choice(ITEMS) + draw.choice([b",", b" ,\r\n\t"]) for _ in range(4))
        texts.append(b" [" + items + draw.choice([b"", *ITEMS]) + draw.choice([b"]", b"\n]\n"]))
    expected = list(map(outcome, texts))
    assert expected.count(None) == 8
    monkeypatch.setattr(json_array_lines, "SHORT_BYTES", 0)
    for size in 1, 2, 7, 1000:
        monkeypatch.setattr(json_array_lines, "BLOCK_BYTES", size)
        assert list(map(outcome, texts)) == expected


@pytest.fixture
def small_parts(monkeypatch):
    for module, name in (
        (byte_source, "FIRST_CHUNK_BYTES"),
        (byte_source, "CHUNK_BYTES"),
        (jsonlines, "CHUNK_BYTES"),
        (json_array_lines, "BLOCK_BYTES"),
        (spool, "_IN_MEMORY_BYTES_MAX"),
    ):
        monkeypatch.setattr(module, name, 2**16)


def as_json(count):
    return b"[%b]" % b",".join(b'{"n":%d,"t":"%b"}' % (n, b"x" * 1000) for n in range(count))


def as_parquet(count):
    sink = io.BytesIO()
    table = pa.table({"n": range(count), "t": ["x" * 1000] * count})
    pa.parquet.write_table(table, sink, row_group_size=50, compression="none", use_dictionary=False)
    return sink.getvalue()


FORMATS = pytest.mark.parametrize(
    ("name", "make"), [("in.json.gz", as_json), ("in.parquet.gz", as_parquet)]
)


@FORMATS
def test_a_file_is_read_up_to_the_limit_and_resumes(small_parts, monkeypatch, name, make):
    content = make(200)
    monkeypatch.setattr(byte_source, "WHOLE_BYTES_MAX", len(content))
    rows = read(gzip.compress(content), name, resumes=True).rows
    assert [row["n"] for row in rows] == list(range(200))
    monkeypatch.setattr(byte_source, "WHOLE_BYTES_MAX", len(content) - 1)
    with pytest.raises(InputError, match="it must be read whole"):
        read(gzip.compress(content), name)


@FORMATS
def test_a_file_is_not_held_in_memory(tmp_path, small_parts, name, make):
    (tmp_path / name).write_bytes(gzip.compress(make(8000), 1))
    source = ByteSource(str(tmp_path / name))
    reader = reader_for(source, Declared())
    tracemalloc.start()
    try:
        assert max(chunk.offset for chunk in reader.chunks(0)) == 8000
        assert tracemalloc.get_traced_memory()[1] < 4 * 2**20
    finally:
        tracemalloc.stop()
        source.close()


def test_a_torn_array_gives_no_chunk(tmp_path, small_parts):
    (tmp_path / "in.json").write_bytes(as_json(300)[:-1])
    source = ByteSource(str(tmp_path / "in.json"))
    with pytest.raises(InputError, match="not closed"):
        next(reader_for(source, Declared()).chunks(0))
    source.close()


@pytest.mark.parametrize("form", [b"[1,%b]", b"%b"])
def test_a_record_has_a_limit(monkeypatch, form):
    monkeypatch.setattr(json_array_lines, "BLOCK_BYTES", 2**12)
    monkeypatch.setattr(json_array_lines, "RECORD_BYTES_MAX", 2**17)
    assert outcome(form % b'"%b"' % (b"x" * (2**17 - 2)))
    assert outcome(form % b'"%b"' % (b"x" * (2**17 - 1))) is None


def test_a_batch_of_cloudevents_is_decoded_in_blocks_with_the_same_result(monkeypatch):
    event = b'{"specversion":"1.0","id":"%d","source":"s","type":"t",\n"data":{"a":1.50}}'
    events = b",".join(event % number for number in range(20))
    expected = cloudevents.structured_lines(b"[%b]" % events)
    monkeypatch.setattr(json_array_lines, "SHORT_BYTES", 0)
    monkeypatch.setattr(json_array_lines, "BLOCK_BYTES", 200)
    assert cloudevents.structured_lines(b"[%b]" % events) == expected
    with pytest.raises(InputError, match="event 21 is not a CloudEvent"):
        cloudevents.structured_lines(b"[%b,1]" % events)
