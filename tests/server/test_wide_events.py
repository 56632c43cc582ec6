"""Wide events that compress well can be queried within the least budget of memory."""

import json
import re
from functools import partial
from pathlib import Path

import pyarrow as pa
import pytest

import headrace
from headrace_broker.memory.budget import MemoryBudget
from headrace_engine import sandbox
from headrace_engine.log import compaction
from headrace_engine.log.batches import EncodedBatch
from headrace_engine.process_pool import ProcessPool
from headrace_engine.rows import tables
from headrace_engine.tasks import Scope
from headrace_services.warehouse.refusals import explained
from support.queries import exact_answer
from support.world import document

MIB = 2**20
LZ4_FAILURE = "LZ4 decompress failed: ERROR_allocation_failed"


@pytest.fixture
async def node(tmp_path, monkeypatch):
    monkeypatch.setattr("headrace_broker.memory.usage.own_bytes", lambda: 0)
    settings = headrace.Settings(memory_bytes=512 * MIB)
    async with headrace.embed(tmp_path / "data", None, settings) as node:
        yield node


def append(node, batches, rows, pad_bytes, **more):
    columns = {"id": pa.arange(0, rows), "pad": pa.repeat("p" * pad_bytes, rows), **more}
    batch = EncodedBatch.of(tables.stamped(pa.table(columns), 0))
    for _ in range(batches):
        node.engine.log["s"].append(batch)


async def test_a_tail_is_compacted_by_its_size_in_memory(node):
    append(node, 15, 1, MIB)
    await node.engine.compactor.compact_if_due("s")
    assert node.engine.log.segments.end("s") == 0
    append(node, 1, 1, MIB)
    await node.engine.compactor.compact_if_due("s")
    assert node.engine.log.segments.end("s") == 16


async def test_a_tail_that_is_not_known_to_be_large_can_be_queried(node, monkeypatch):
    """A restart forgets how much has been appended."""
    monkeypatch.setattr(compaction, "TAIL_UNPACKED_BYTES", 2**62, raising=False)
    await node.streams.publish("s", b'{"id": 0}')
    append(node, 8, 800, 10_000)
    answer = await exact_answer(node, "select count(*), max(id), max(length(pad)) from s")
    assert answer["rows"] == [[6401, 799, 10_000]]


async def test_only_the_used_columns_of_arrow_files_are_read(node):
    spans = pa.array([(1, 2, 3)] * 100, pa.month_day_nano_interval())
    append(node, 25, 100, 100_000, span=spans)
    answer = await exact_answer(node, "select count(*), max(id) from s")
    assert answer["rows"] == [[2500, 99]]
    assert not any(segment.is_parquet for segment in node.engine.log.segments.of("s"))


@pytest.mark.parametrize(
    ("message", "lacks"),
    [
        (LZ4_FAILURE, "memory"),
        ("ZSTD decompression failed: Allocation error : not enough memory", "memory"),
        ("Out of Memory Error: failed to allocate data of size 16.0 MiB", "memory"),
        ("malloc of size 64000000 failed", "memory"),
        ("LZ4 decompress failed: ERROR_frameType_unknown", None),
        ("Conversion Error: Could not convert string 'Out of Memory' to INT32", None),
    ],
)
def test_a_failed_allocation_in_any_library_is_a_lack_of_memory(message, lacks):
    assert explained(OSError(message)).lacks == lacks


async def test_a_failed_allocation_in_the_sandbox_is_an_overrun():
    box = sandbox.Sandbox(ProcessPool(MemoryBudget(1024 * MIB).workers))
    with pytest.raises(sandbox.OverrunError, match="the limit on memory"):
        await box.run_briefly(partial(exec, f"raise OSError({LZ4_FAILURE!r})"), Scope())


async def test_a_run_has_the_fields_that_the_manual_shows(node):
    manual = (Path(__file__).parents[2] / "docs/reference/runs.md").read_text()
    example = re.search(r"## The run object.*?```json(.*?)```", manual, re.DOTALL)[1]
    run = await node.submit(document("<query>select 1</query>"), wait_s=60)
    assert json.loads(example).keys() == (await node.run(run["id"])).keys()
