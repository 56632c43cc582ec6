"""Arrow and Parquet count at their unpacked size, which is found before they are unpacked."""

import io

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from headrace_broker.faults import FailedError
from headrace_broker.kit import ipc_size
from headrace_broker.kit.unpacked_size import TooLargeError, measure, row_sizes
from headrace_engine.streaming import replies
from headrace_services.formats import arrow
from headrace_services.formats.byte_source import MemorySource
from headrace_services.formats.declared import Declared
from headrace_services.formats.reading import reader_for
from headrace_services.formats.records import InputError
from headrace_services.ingest import body_memory, group_decoder
from support.world import open_node

ARROW = "application/vnd.apache.arrow.stream"
MIB = 2**20
TEXT = "x" * 1000


def ipc(table, new=pa.ipc.new_stream, **options):
    with new(file := io.BytesIO(), table.schema, options=pa.ipc.IpcWriteOptions(**options)) as to:
        to.write_table(table)
    return file.getvalue()


def zeros(count):
    return pa.array(np.zeros(count, np.int32))


def dictionary(count, entries=None):
    return pa.DictionaryArray.from_arrays(zeros(count), entries or pa.array([TEXT]))


def runs(count):
    return pa.RunEndEncodedArray.from_arrays([count], [TEXT])


def one_list(items):
    return pa.LargeListArray.from_arrays([0, len(items)], items)


def list_views(count):
    return pa.ListViewArray.from_arrays(zeros(count), pa.array([1] * count, pa.int32()), [TEXT])


def views(count):
    one = pa.array([TEXT], pa.string_view())
    _, view, data = one.buffers()
    buffers = [None, pa.py_buffer(view.to_pybytes()[:16] * count), data]
    return pa.Array.from_buffers(one.type, count, buffers)


def nulls(count):
    return pa.Array.from_buffers(pa.null(), count, [None])


# Each makes a column of about 1,000 bytes times `count`.
ENCODINGS = {
    "dictionary": dictionary,
    "runs": runs,
    "views": views,
    "list views": list_views,
    "nulls in a list": lambda count: one_list(nulls(250 * count)),
    "runs in a list": lambda count: one_list(runs(count)),
    "dictionary in a struct": lambda count: pa.StructArray.from_arrays([dictionary(count)], "a"),
    "dictionary of lists": lambda count: dictionary(count, one_list(nulls(250))),
    "fixed lists": lambda count: pa.FixedSizeListArray.from_arrays(dictionary(count), 10),
    "keys that repeat": lambda count: pa.StructArray.from_arrays(
        [nulls(count)] * 2, ["a" * 500, "A" * 500]
    ),
}


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_an_encoding_counts_as_the_values_that_it_stands_for(encoding):
    table = pa.table({"v": ENCODINGS[encoding](1000)})
    size_bytes = measure(table, MIB)
    assert size_bytes == pytest.approx(10**6, rel=0.04)
    assert measure(table, size_bytes) == row_sizes(table.to_batches()[0], MIB).sum()
    with pytest.raises(TooLargeError):
        measure(table, size_bytes - 1)


@pytest.mark.parametrize("kind", [pa.string(), pa.string_view(), pa.dictionary(pa.int8(), "str")])
def test_a_long_value_counts_only_for_the_rows_that_have_it(kind):
    batch = pa.record_batch({"v": pa.array([TEXT, "a", None, TEXT, "abc"], kind)})
    assert (row_sizes(batch.slice(1), MIB) - 12).tolist() == [1, 0, 1000, 3]


@pytest.mark.parametrize("new", [pa.ipc.new_stream, pa.ipc.new_file])
@pytest.mark.parametrize("codec", ["zstd", "lz4"])
def test_compressed_buffers_count_at_the_size_that_they_state(new, codec):
    table = pa.table({"n": zeros(MIB // 4), "d": dictionary(MIB // 4, pa.array(["x" * MIB]))})
    body = ipc(table, new, compression=codec)
    assert len(body) < MIB // 10
    assert (ipc_size.exceeds(body, 3 * MIB), ipc_size.exceeds(body, 3 * MIB + 2000)) == (
        True,
        False,
    )


def test_each_delta_counts_as_a_copy_of_its_dictionary():
    entries = pa.array(["x" * MIB, *"abcdefghi"])
    table = pa.table({"v": pa.chunked_array([dictionary(1, entries[:n]) for n in range(1, 11)])})
    body = ipc(table, emit_dictionary_deltas=True)
    assert len(body) < 2 * MIB
    assert (ipc_size.exceeds(body, 10 * MIB), ipc_size.exceeds(body, 11 * MIB)) == (True, False)


@pytest.mark.virtual_time
async def test_a_body_is_stored_up_to_the_limit_and_refused_beyond_it(tmp_path, monkeypatch):
    monkeypatch.setattr(body_memory, "UNPACKED_BYTES_MAX", 4 * MIB)
    monkeypatch.setattr(arrow, "PIECE_BYTES", MIB)
    monkeypatch.setattr(group_decoder, "_KEPT_BYTES_MAX", MIB)
    async with open_node(tmp_path, "2026-03-01T00:00Z") as node:
        for make in ENCODINGS.values():
            fits, too_large = (pa.table({"v": make(count)}) for count in (4000, 4300))
            with pytest.raises(Exception, match="over 4 MiB when unpacked; send it in parts"):
                await node.streams.publish("s", ipc(too_large, compression="zstd"), ARROW)
            receipt = await node.streams.publish("s", ipc(fits, compression="zstd"), ARROW)
            assert receipt == {"accepted": len(fits), "rejected": 0}
        first = b"".join([part async for part in node.streams.read("s", limit=4000)])
        assert first == f'{{"v":"{TEXT}"}}\n'.encode() * 4000


def test_a_services_frame_that_unpacks_to_too_much_is_refused():
    reply = pa.table({"v": one_list(runs(600_000))})
    with pytest.raises(FailedError, match="over 512 MiB when unpacked"):
        replies.pack_batch(reply, pa.table({"n": [1]}))
    assert replies.pack_batch(pa.table({"v": one_list(runs(600))}), pa.table({"n": [1]}))


def parquet_chunks(table, offset=0, **options):
    pq.write_table(table, file := io.BytesIO(), store_schema=False, compression="zstd", **options)
    reader = reader_for(MemorySource(file.getvalue(), ".parquet"), Declared())
    return reader.chunks(offset)


def test_parquet_whose_dictionary_stands_for_much_is_read_in_bounded_chunks():
    indices = pa.array([0] * 100 + [1] * 1000, pa.int32())
    table = pa.table({"v": pa.DictionaryArray.from_arrays(indices, ["a", "x" * 100_000])})
    chunks = list(parquet_chunks(table))
    assert sum(len(chunk.content) for chunk in chunks) == chunks[-1].offset == 1100
    assert max(measure(chunk.content, 2**30) for chunk in chunks) < 9 * MIB
    assert [c.offset for c in parquet_chunks(table, chunks[2].offset)] == [
        chunk.offset for chunk in chunks[3:]
    ]


def test_parquet_with_shared_prefixes_is_read_in_bounded_chunks():
    table = pa.table({"v": ["x" * 100_000] * 200})
    options = {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"}
    assert [len(chunk.content) for chunk in parquet_chunks(table, **options)] == [83, 83, 34]


def test_a_record_of_parquet_that_unpacks_to_over_64_mib_is_refused():
    def table(count):
        return pa.table({"v": one_list(dictionary(count, pa.array(["x" * MIB])))})

    assert [chunk.offset for chunk in parquet_chunks(table(63))] == [1]
    with pytest.raises(InputError, match="a record is over 64 MiB"):
        list(parquet_chunks(table(65)))
