"""A file source and the stream writer: order, source offsets, and resuming."""

import asyncio
import json
from contextlib import asynccontextmanager

import msgspec
import pytest

from headrace.language import VOCABULARY
from headrace_broker.broker import Broker
from headrace_engine.engine import Engine
from headrace_engine.rows import jsonrows
from headrace_engine.storage.sqlite import SqliteStore
from headrace_engine.tasks import task_group
from headrace_services.formats.records import InputError
from headrace_services.ingest.bodies import LINES
from headrace_services.ingest.file_source import FileSource
from headrace_services.ingest.stream_writer import StreamWriter
from support.world import document


class Ingest:
    """The stream `in` with its writer, and the state tree for source offsets."""

    def __init__(self, folder, engine, writer, offsets):
        self.folder = folder
        self.engine = engine
        self.writer = writer
        self.offsets = offsets

    def source(self, records):
        path = self.folder / "in.jsonl"
        path.write_text("".join(json.dumps(record) + "\n" for record in records))
        return FileSource(self.engine, "run", "in", None, str(path), self.offsets, self.writer)

    async def publish(self, record):
        return await self.writer.publish(json.dumps(record).encode(), LINES, {}, lambda _: None)

    async def events(self, name="in"):
        stream = self.engine.log[name]
        batches = stream.scan(0, stream.head.end_offset)
        return [event async for _, batch in batches for event in jsonrows.padded_records(batch)]


@asynccontextmanager
async def opened(folder):
    store = SqliteStore(folder / "data")
    async with Engine.open(store, Broker(), VOCABULARY) as engine, task_group() as tasks:
        writer = StreamWriter(engine, "in", await engine.load_tree("schemas"), tasks)
        yield Ingest(folder, engine, writer, await engine.load_tree("offsets"))


def test_crashes_change_neither_the_events_nor_the_lines_of_dead_letters(world, set_batch_bytes):
    set_batch_bytes(60)
    records = [{"i": "odd" if i % 7 == 0 else i} if i % 10 else "{torn" for i in range(1, 60)]
    world.feed("in", records)
    run = world.run_crashing(document('<pipeline from="in" to="out"/>'), [4] * 12)
    assert run["state"] == "finished"
    assert world.rows("out") == [record for record in records if record != "{torn"]
    lines = [letter["reason"].partition(":")[0] for letter in world.rows("dead_letters")]
    assert lines == [f"line {number}" for number in range(10, 60, 10)]


async def test_an_offset_of_format_1_resumes_at_its_line(tmp_path):
    async with opened(tmp_path) as ingest:
        stored = b'{"offset":11,"line":1,"fields":{"v":{"kind":"text"}},"accepted":1}'
        ingest.offsets.set("in", msgspec.Raw(stored))
        source = ingest.source([{"v": "a"}, {"v": 2}, []])
        await source.run()
        assert await ingest.events() == [{"v": 2}]
        (letter,) = await ingest.events("dead_letters")
        assert letter["reason"] == "line 3: [] is not a JSON object"
        assert (source.source_offset.accepted, source.source_offset.rejected) == (2, 1)


async def test_an_event_owes_nothing_to_earlier_files_and_bodies(tmp_path):
    async with opened(tmp_path) as ingest:
        await ingest.publish({"a": "text"})
        await ingest.source([{"a": 1, "b": "text"}]).run()
        await ingest.publish({"b": 3})
        assert await ingest.events() == [{"a": "text"}, {"a": 1, "b": "text"}, {"b": 3}]


async def test_a_cancelled_source_leaves_the_writer_usable_and_resumes_exactly(
    tmp_path, set_batch_bytes
):
    set_batch_bytes(40)
    records = [{"i": i} for i in range(200)]
    async with opened(tmp_path) as ingest:
        source = ingest.source(records)
        reading = asyncio.create_task(source.run())
        while source.source_offset.accepted < 20 and not reading.done():
            await asyncio.sleep(0)
        reading.cancel()
        with pytest.raises(asyncio.CancelledError):
            await reading
        stop = source.source_offset.accepted
        assert await ingest.publish({"i": -1}) == {"accepted": 1, "rejected": 0}
        await ingest.source(records).run()
        assert await ingest.events() == [*records[:stop], {"i": -1}, *records[stop:]]


async def test_a_file_is_not_read_into_a_stream_that_has_ended(tmp_path):
    async with opened(tmp_path) as ingest:
        ingest.engine.log["in"].end()
        with pytest.raises(InputError, match="the stream 'in' has ended"):
            await ingest.source([{"i": 0}]).run()
        assert await ingest.events() == []
