"""Listing, replaying and discarding dead letters.

Dead letters are events of the built-in stream `dead_letters`, which is append-only. So a letter
that has been replayed or discarded is *settled*: its id is stored, in the same transaction as the
replay, and listings leave it out.
"""

import asyncio
import base64
from collections import defaultdict
from collections.abc import AsyncIterator, Collection
from typing import Any, NamedTuple, cast

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from headrace.runtime import Runtime
from headrace.schemas.streams import DeadLetter
from headrace_dscl import decimals
from headrace_dscl.declare import within
from headrace_dscl.elements.activities import Pipeline
from headrace_dscl.elements.common import Step
from headrace_engine.rows import jsonrows
from headrace_engine.runtime.scheduler import UnknownError
from headrace_engine.stages import DEAD_LETTERS, OF_OTHER
from headrace_engine.storage.keys import KeyedStateOwner, RunKey, ServerKey, StepKey
from headrace_engine.storage.state_tree import StateTree
from headrace_engine.workflow.lifecycle import ENDED, ConflictError
from headrace_engine.workflow.run import Run
from headrace_services.formats.records import InputError
from headrace_services.formats.text_encoding import message_as_utf_8
from headrace_services.ingest.bodies import CSV, LINES

_LETTERS_AT_ONCE = 5000
_MAY_BE_APPLIED = (
    "the service may have applied these rows, and a replay has a new key; "
    "ask it about the key in each reason, then replay by id, or discard"
)


class _Route(NamedTuple):
    """Where a letter goes when it is replayed. Letters with one route are replayed together."""

    stream: str
    run: str | None = None
    """The run whose stage takes it. With None, the record is published to the stream again."""
    csv_header: str = ""
    is_dead_end: bool = False

    @classmethod
    def of(cls, letter: DeadLetter) -> _Route:
        stream = letter["stream"] or ""
        activity = letter["activity"]
        if not activity:
            return cls(stream, csv_header=letter.get("header") or "")
        if not letter["run"] or activity.endswith(OF_OTHER):
            return cls(stream, is_dead_end=True)
        return cls(stream, letter["run"])


class DeadLetters:
    """The dead letters that wait. `run`, `stream` and `ids` narrow them, each if it is given."""

    def __init__(self, runtime: Runtime, counts: StateTree) -> None:
        self._engine = runtime.engine
        self._scheduler = runtime.scheduler
        self._stream_writer = runtime.stream_writer
        self._counts = counts
        self._settled_to = 0
        """No dead letter before this offset waits."""
        self._settling = asyncio.Lock()

    @property
    def count(self) -> int:
        log = self._engine.log[DEAD_LETTERS]
        lost = sum(stop - start for start, stop in log.lost)
        gone = max(log.head.start_offset, self._settled_count)
        return max(log.head.end_offset - gone - lost, 0)

    @property
    def _settled_count(self) -> int:
        return self._counts.get(ServerKey.SETTLED_LETTERS, int) or 0

    async def batches(
        self, run: str | None, stream: str | None, ids: Collection[str]
    ) -> AsyncIterator[list[DeadLetter]]:
        """Yield the letters that have been neither replayed nor discarded, oldest first."""
        engine = self._engine
        log = engine.log[DEAD_LETTERS]
        offset = self._settled_to
        stop = log.head.end_offset
        wanted = {
            "run": [await self._scheduler.find(run)] if run else [],
            "stream": [stream] if stream else [],
            "id": list(ids),
        }
        await engine.journal.durable()
        while (start := log.first_from(offset)) < stop:
            table = await log.read(start, min(stop - start, _LETTERS_AT_ONCE))
            offset = start + table.num_rows
            for column, values in wanted.items():
                if values:
                    table = table.filter(pc.is_in(table[column], pa.array(values)))
            letters = cast(list[DeadLetter], await engine.work(jsonrows.padded_records, table))
            settled = await engine.store.keyed_state(
                KeyedStateOwner.SETTLED_LETTERS, [letter["id"] for letter in letters]
            )
            if len(settled) == offset - start and start == log.first_from(self._settled_to):
                self._settled_to = offset
            yield [letter for letter in letters if letter["id"] not in settled]

    async def discard(self, run: str | None, stream: str | None, ids: Collection[str]) -> int:
        """Discard letters, and return how many."""
        count = 0
        async with self._settling:
            async for letters in self.batches(run, stream, ids):
                if letters:
                    self._settle(letters)
                    count += len(letters)
            await self._engine.journal.durable()
        return count

    async def replay(
        self, run: str | None, stream: str | None, ids: Collection[str]
    ) -> tuple[int, int]:
        """Replay letters, and return how many were replayed and how many were skipped.

        It skips letters with nowhere to go, and letters that a service may have applied unless
        `ids` names them. If it can replay none, it raises `ConflictError` with the first reason.
        """
        count = 0
        reasons: list[str] = []
        async with self._settling:
            async for letters in self.batches(run, stream, ids):
                groups = defaultdict(list)
                for letter in letters:
                    if letter.get("outcome") and not ids:
                        reasons.append(_MAY_BE_APPLIED)
                    else:
                        groups[_Route.of(letter)].append(letter)
                for route, group in groups.items():
                    try:
                        await self._send(route, group)
                        count += len(group)
                    except (ConflictError, UnknownError, InputError) as error:
                        reasons += [str(error) for _ in group]
            await self._engine.journal.durable()
        if reasons and not count:
            raise ConflictError(reasons[0])
        return count, len(reasons)

    def _settle(self, letters: list[DeadLetter]) -> None:
        self._counts.set(ServerKey.SETTLED_LETTERS, self._settled_count + len(letters))
        keyed_state = self._engine.journal.changes.keyed_state
        for letter in letters:
            keyed_state[KeyedStateOwner.SETTLED_LETTERS, letter["id"]] = b""

    async def _send(self, route: _Route, letters: list[DeadLetter]) -> None:
        if route.is_dead_end:
            raise ConflictError(
                "a sink or a stage's other input has refused these; publish them mended"
            )
        if route.run:
            await self._send_to_stages(route.run, letters)
            return
        writer = self._stream_writer(route.stream)
        encoding = writer.schema.declared.encoding
        records = [_record_as_utf_8(letter, encoding) for letter in letters]
        body = route.csv_header.encode() + b"\n".join(records)
        media_type = CSV if route.csv_header else LINES
        await writer.publish(body, media_type, {}, lambda _: self._settle(letters))

    async def _send_to_stages(self, run_id: str, letters: list[DeadLetter]) -> None:
        """Put each row in the inbox of its stage's pipeline, for that pipeline's next batch."""
        async with self._scheduler.hold(run_id) as run:
            pipelines = _open_pipelines(run)
            rows = defaultdict(list)
            for letter in letters:
                stage = letter["activity"]
                if stage not in pipelines:
                    raise ConflictError(
                        f"the stage {stage!r} of run {run_id} has ended; publish the records instead"
                    )
                rows[pipelines[stage]].append((stage, _row_of(letter)))
            inbox = run.tree.child(RunKey.REPLAYS)
            for pipeline, added in rows.items():
                inbox.set(pipeline.id, [*(inbox.get(pipeline.id, list) or ()), *added])
                self._engine.log[pipeline.source].wake_readers()
            self._settle(letters)


def _row_of(letter: DeadLetter) -> dict[str, Any]:
    """Return a letter's row, in which the columns that were decimals are decimals again."""
    row = cast(dict[str, Any], letter["record"])
    names = msgspec.json.decode(letter.get("decimals") or "[]")
    return row | {
        name: decimals.of(row[name]) for name in names if type(row.get(name)) in (int, float)
    }


def _record_as_utf_8(letter: DeadLetter, encoding: str) -> bytes:
    """Return a letter's record. Bytes that were not UTF-8 are read in the stream's present encoding."""
    if encoded := letter.get("record_base64"):
        return message_as_utf_8(base64.b64decode(encoded), encoding)
    return cast(str, letter["record"]).encode()


def _open_pipelines(run: Run) -> dict[str, Pipeline]:
    """Return, by the id of each of their stages, the pipelines of a run that can still take rows."""
    if run.state in ENDED:
        return {}
    closed = run.tree.child(RunKey.REPLAYS).child(RunKey.REPLAYS_CLOSED).values
    return {
        step.id: pipeline
        for pipeline in run.network.pipelines
        if StepKey.DONE + pipeline.id not in run.tree.values and pipeline.id not in closed
        for step in within(pipeline, Step)
    }
