"""A bounded source: one file or pipe, read once from its start to its end, as `--input` asks.

The source cuts its input into chunks of whole records, on a thread of its own, and submits them to
the stream's `StreamWriter`. The writer decodes them side by side and commits them in order, each with
the source offset that follows it. After a crash, reading resumes from the stored offset, so every
record becomes one event or one dead letter, exactly once.

Only a few chunks are in flight. A chunk's slot is freed when the chunk is durable and the stream's
readers have had a moment to keep up, which bounds memory and passes backpressure on to a pipe.
"""

import asyncio
from concurrent.futures import ThreadPoolExecutor

from msgspec import Struct

from headrace_dscl.elements.document import Stream
from headrace_dscl.network import digest
from headrace_dscl.shapes import Shape
from headrace_engine.engine import Engine
from headrace_engine.storage.state_tree import StateTree
from headrace_engine.tasks import Scope, task_group
from headrace_engine.workers import WORKERS
from headrace_engine.workflow.lifecycle import ConflictError
from headrace_services.formats.byte_source import ByteSource, PipeDigest
from headrace_services.formats.declared import Declared
from headrace_services.formats.dialect import CsvDialect
from headrace_services.formats.reading import reader_for
from headrace_services.formats.records import Chunk, InputError, Reader, Reject
from headrace_services.ingest.dead_letters import DeadLetter, dead_letter_for
from headrace_services.ingest.stream_writer import Receipt, StreamWriter

_REMARKS_MAX = 5
MEMORY_WAIT_S = 120.0


class SourceOffset(Struct):
    """How far an input has been committed, and what has come of it. It is stored with each chunk."""

    offset: int = 0
    """Where the next chunk starts, in the reader's own unit."""
    line: int = 0
    """How many lines or records come before the next chunk."""
    fields: dict[str, Shape] = {}  # msgspec copies it.
    """The learned fields, in a store of format 1. They move to the stream's schema on resuming."""
    accepted: int = 0
    rejected: int = 0
    done: bool = False
    title: str = ""
    """The text above a CSV header, which was left out."""
    digest: PipeDigest = (0, 0)
    """For a pipe, which cannot be looked at beforehand: how many bytes it gave, and their CRC."""
    state: bytes = b""
    """The reader's state at `offset`."""
    left_out: tuple[str, ...] = ()
    """Remarks on the first few lines below the header that were left out, such as a row of units."""


class FileSource:
    """Reads one input of a run into a stream, and keeps the offset from which to resume."""

    def __init__(
        self,
        engine: Engine,
        run: str,
        stream: str,
        declaration: Stream | None,
        path: str,
        tree: StateTree,
        writer: StreamWriter,
    ) -> None:
        """`path` may be "-", for standard input. The offset is stored in `tree`, under `stream`.

        `writer` is the one writer of the stream that gets the events.
        """
        self._engine = engine
        self._run_id = run
        self._declaration = declaration
        self._tree = tree
        self._writer = writer
        self.stream = stream
        self.path = path
        self.into = writer.name
        """The stream that gets the events. For `--arrival` it is a staging stream, not `stream`."""
        self.source_offset = tree.get(stream, SourceOffset) or SourceOffset()
        self.share_read: float | None = None
        """The fraction of the file that is committed, or None if that is not known."""

    async def run(self) -> None:
        """Read to the end. On `InputError` or cancellation, what is committed stays in the stream."""
        if self.source_offset.done:
            return
        try:
            source = ByteSource(self.path, self.source_offset.digest)
            with ThreadPoolExecutor(1, "file-source") as thread:
                try:
                    await self._submit_chunks(source, thread)
                finally:
                    source.abandon()
                    thread.submit(source.close)
        except (InputError, ConflictError) as error:  # A conflict means that the stream has ended.
            name = "standard input" if self.path == "-" else self.path
            raise InputError(f"cannot read {name}: {error}") from None
        self.source_offset.done = True
        self._tree.set(self.stream, self.source_offset)

    async def _submit_chunks(self, source: ByteSource, thread: ThreadPoolExecutor) -> None:
        """Hand every remaining chunk to the writer, and return when the last one is durable."""
        loop = asyncio.get_running_loop()
        declared = Declared().updated(self._declaration)
        reader = await loop.run_in_executor(
            thread, reader_for, source, declared, CsvDialect(), self.source_offset.state
        )
        self.source_offset.line = self.source_offset.line or reader.lines_before
        self.source_offset.title = reader.title
        chunks = reader.chunks(self.source_offset.offset)
        self._prepare_schema()

        scope = Scope()
        slots = asyncio.Semaphore(0)
        # The first chunk goes alone, as those of CSV need the types that it finds.
        slots_to_free = 1 + WORKERS
        try:
            async with task_group() as tasks:
                while chunk := await loop.run_in_executor(thread, next, chunks, None):
                    origin = _ChunkOrigin(
                        self, chunk._replace(content=None), source.digest, source.share_read
                    )
                    receipt = self._writer.submit_chunk(reader, chunk.content, origin, scope)
                    del chunk  # Its memory is freed as soon as it has committed.
                    tasks.create_task(self._free_slots(receipt, slots, slots_to_free))
                    slots_to_free = 1
                    await slots.acquire()
                    await self._wait_for_memory()
        finally:
            scope.halt()

    async def _wait_for_memory(self) -> None:
        """Wait while memory is short, but not for ever, as a job has no operator to free any."""
        memory = self._engine.memory
        if not await memory.wait_for_room(MEMORY_WAIT_S):
            raise InputError(
                f"memory has been short for {MEMORY_WAIT_S:.0f} s, with {memory.used_bytes >> 20:,} "
                f"of {memory.limit_bytes >> 20:,} MiB in use; resume with a higher --memory"
            )

    def _prepare_schema(self) -> None:
        """Give the writer the declaration, and any fields that an offset of format 1 holds."""
        self._writer.adopt_fields(self.source_offset.fields)
        self.source_offset.fields = {}
        if self._declaration is not None:
            self._writer.declare(self._declaration)

    async def _free_slots(
        self, receipt: asyncio.Future[Receipt], slots: asyncio.Semaphore, count: int
    ) -> None:
        """Let `count` more chunks be cut once a chunk is durable. Raise if that chunk has failed."""
        await receipt
        await self._engine.log[self.into].wait_for_readers()
        for _ in range(count):
            slots.release()

    def _dead_letter(self, reject: Reject, reader: Reader) -> DeadLetter:
        """Make the dead letter of a record in the chunk that follows the source offset."""
        number = self.source_offset.line + reject.line + 1
        letter_id = digest(f"{self._run_id} {self.stream} {number}".encode())
        position = f"{reader.unit} {number}"
        letter = dead_letter_for(reject, letter_id, self.stream, position)
        letter["run"] = self._run_id
        return letter

    def _advance(self, origin: _ChunkOrigin, receipt: Receipt, lines: int) -> None:
        """Move the source offset past a chunk, in the transaction that holds its events."""
        offset = self.source_offset
        offset.offset = origin.chunk.offset
        offset.state = origin.chunk.state
        remarks = dict.fromkeys(offset.left_out + origin.chunk.left_out)
        offset.left_out = tuple(remarks)[:_REMARKS_MAX]
        offset.digest = origin.pipe_digest
        offset.line += lines
        offset.accepted += receipt["accepted"]
        offset.rejected += receipt["rejected"]
        self._tree.set(self.stream, offset)
        self.share_read = origin.share_read


class _ChunkOrigin(Struct, frozen=True):
    """The `Origin` of one chunk: its source, and how far that had read when it cut the chunk."""

    source: FileSource
    chunk: Chunk
    """Without its content."""
    pipe_digest: PipeDigest
    share_read: float | None

    def dead_letter(self, reject: Reject, reader: Reader) -> DeadLetter:
        return self.source._dead_letter(reject, reader)

    def commit(self, receipt: Receipt, lines: int) -> None:
        self.source._advance(self, receipt, lines)
