"""Publishing to streams, reading them, and the dead letters among them."""

import asyncio
import base64
from collections import defaultdict
from collections.abc import AsyncIterator, Collection
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from headrace.node.errors import NoRoomError, RequestError, validate_name
from headrace.node.receipts import Receipts
from headrace.runtime import Runtime
from headrace_dscl.declare import within
from headrace_dscl.elements.common import Step
from headrace_dscl.network import Network
from headrace_engine.rows import jsonrows, tables
from headrace_engine.runtime.scheduler import UnknownError
from headrace_engine.stages import BUILT_IN, DEAD_LETTERS, OF_OTHER
from headrace_engine.storage.keys import KeyedStateOwner, RunKey, ServerKey, StepKey
from headrace_engine.storage.state_tree import StateTree
from headrace_engine.tasks import Scope
from headrace_engine.workflow.lifecycle import ENDED, ConflictError
from headrace_services.connectors.manager import bindings_of
from headrace_services.formats.cloudevents import Attributes
from headrace_services.formats.records import InputError
from headrace_services.ingest.stream_writer import CSV, LINES, Receipt, StreamWriter

_NOWHERE = "nowhere"
_MAY_BE_APPLIED = (
    "the service may have applied these rows, and a replay has a new key; "
    "ask it about the key in each reason, then replay by id, or discard"
)


class Streams:
    def __init__(self, runtime: Runtime, receipts: Receipts, counts: StateTree) -> None:
        self._engine = runtime.engine
        self._runs = runtime.scheduler
        self._receipts = receipts
        self.ties = runtime.connectors
        self.stream_writer = runtime.stream_writer
        self._settled_to = 0
        """No dead letter before this offset waits."""
        self._settling = asyncio.Lock()
        self._counts = counts

    @property
    def letters_waiting(self) -> int:
        letters = self._engine.log[DEAD_LETTERS]
        lost = sum(stop - start for start, stop in letters.lost)
        gone = max(letters.head.first, self._counts.get(ServerKey.SETTLED_LETTERS, int) or 0)
        return max(letters.head.size - gone - lost, 0)

    def _stream_writer(self, name: str) -> StreamWriter:
        return self.stream_writer(_writable(name))

    def declare(self, network: Network) -> None:
        for name in network.streams.keys() - {*BUILT_IN}:
            self._stream_writer(name).declare(network.streams[name])
        self.ties.declare(network.name, list(bindings_of(network)))

    async def publish(
        self,
        name: str,
        body: bytes,
        media_type: str = LINES,
        key: str | None = None,
        attributes: Attributes | None = None,
    ) -> Receipt:
        """Store a body's events. With `attributes`, the body is the data of a CloudEvent."""
        stream_writer = self._stream_writer(name)
        if self._engine.disk_is_low():
            raise NoRoomError("the disk is down to its reserve; free some space, and publish again")
        try:
            receipt: Receipt = await self._receipts.once(
                f"stream {name}",
                key,
                body,
                lambda keep: stream_writer.publish(body, media_type, attributes or {}, keep),
            )
        except InputError as error:
            raise RequestError(f"cannot read the body: {error}") from None
        return receipt

    async def end(self, name: str) -> None:
        self._engine.log[_writable(name)].end()
        await self._engine.journal.durable()

    def listing(self) -> list[dict[str, Any]]:
        heads = {name: self._engine.log[name].head for name in sorted(self._engine.heads.values)}
        return [
            {"name": name, "events": head.size, "ended": head.ended, "own": name in BUILT_IN}
            for name, head in heads.items()
        ]

    async def describe(self, name: str) -> dict[str, Any]:
        stream = self._engine.log[validate_name("stream", name)]
        head = stream.head
        parts = await stream.parts(max(head.size - 100, head.first), size := head.size)
        kinds = {
            n: tables.shape_of(part[n].type).kind for part in parts for n in tables.visible(part)
        }
        fields = [{"name": field, "type": kind} for field, kind in kinds.items()]
        return {"name": name, "events": size, "ended": head.ended, "fields": fields}

    async def read(
        self, name: str, offset: int = 0, follow: Scope | None = None, limit: int | None = None
    ) -> AsyncIterator[bytes]:
        """JSON Lines up to the present end, or with `follow` until that halts or the stream ends."""
        engine, stream = self._engine, self._engine.log[validate_name("stream", name)]
        stop = (
            stream.head.size
            if limit is None
            else min(stream.head.size, stream.first_from(offset) + limit)
        )
        yield b""  # A follower learns at once that it is following.
        while await stream.has(offset, follow) if follow else offset < stop:
            if offset < stream.first_from(offset):
                offset = stream.first_from(offset)
                continue
            table = await stream.read(offset, 2**14 if follow else min(stop - offset, 2**14))
            offset += table.num_rows
            table = tables.with_retracted(table)
            lines = await engine.work_on(table.get_total_buffer_size(), jsonrows.json_lines, table)
            await engine.journal.durable()
            yield lines

    async def letters(
        self, run: str | None, stream: str | None, ids: Collection[str]
    ) -> AsyncIterator[list[dict[str, Any]]]:
        """The dead letters that have been neither replayed nor discarded."""
        engine, log, offset = self._engine, self._engine.log[DEAD_LETTERS], self._settled_to
        stop = log.head.size
        wanted = {
            "run": [await self._runs.find(run)] if run else [],
            "stream": [stream] if stream else [],
            "id": list(ids),
        }
        await engine.journal.durable()
        while (offset := log.first_from(offset)) < stop:
            table = await log.read(offset, min(stop - offset, 5000))
            start, offset = offset, offset + table.num_rows
            for column, values in wanted.items():
                table = table.filter(pc.is_in(table[column], pa.array(values))) if values else table
            letters = await engine.work(jsonrows.records, table)
            settled = await engine.store.keyed_state(
                KeyedStateOwner.SETTLED_LETTERS, [letter["id"] for letter in letters]
            )
            if len(settled) == offset - start and start == log.first_from(self._settled_to):
                self._settled_to = offset
            yield [letter for letter in letters if letter["id"] not in settled]

    async def settle(
        self, replay: bool, run: str | None, stream: str | None, ids: Collection[str]
    ) -> tuple[int, int]:
        """Replay or discard dead letters, and say how many, and how many were skipped.

        A replay skips those with nowhere to go, and those that a service may have applied unless `ids` names them.
        """
        count, refusals = 0, list[Exception]()
        async with self._settling:
            async for letters in self.letters(run, stream, ids):
                groups = defaultdict(list)
                for letter in letters:
                    if replay and not ids and letter.get("outcome"):
                        refusals.append(ConflictError(_MAY_BE_APPLIED))
                        continue
                    activity = letter["activity"]
                    is_final = activity and (not letter["run"] or activity.endswith(OF_OTHER))
                    home = _NOWHERE if is_final else activity and letter["run"]
                    groups[home, letter["stream"], letter.get("header")].append(letter)
                for (run_id, source, header), group in groups.items():
                    try:
                        if not replay:
                            self._mark(group)
                        elif run_id == _NOWHERE:
                            raise ConflictError(
                                "a sink or a stage's other input has refused these; publish them mended"
                            )
                        elif run_id:
                            await self._back_to_stage(run_id, group)
                        else:
                            await self._back_to_stream(source, header or "", group)
                        count += len(group)
                    except (ConflictError, UnknownError, InputError) as error:
                        refusals += [error] * len(group)
            await self._engine.journal.durable()
        if refusals and not count:
            raise ConflictError(str(refusals[0]))
        return count, len(refusals)

    def _mark(self, letters: list[dict[str, Any]]) -> None:
        self._counts.set(
            ServerKey.SETTLED_LETTERS,
            (self._counts.get(ServerKey.SETTLED_LETTERS, int) or 0) + len(letters),
        )
        self._engine.journal.changes.keyed_state.update(
            ((KeyedStateOwner.SETTLED_LETTERS, letter["id"]), b"") for letter in letters
        )

    async def _back_to_stream(self, name: str, header: str, letters: list[dict[str, Any]]) -> None:
        originals = (
            base64.b64decode(x["record_base64"]) if x.get("record_base64") else x["record"].encode()
            for x in letters
        )
        await self._stream_writer(name).publish(
            header.encode() + b"\n".join(originals),
            CSV if header else LINES,
            {},
            lambda _: self._mark(letters),
        )

    async def _back_to_stage(self, run_id: str, letters: list[dict[str, Any]]) -> None:
        async with self._runs.hold(run_id) as run:
            homes = {
                step.id: p
                for p in run.network.pipelines
                for step in within(p, Step)
                if StepKey.DONE + p.id not in run.tree.values
                and p.id not in run.tree.child(RunKey.REPLAYS).child(RunKey.REPLAYS_CLOSED).values
            }
            for stage in {letter["activity"] for letter in letters}:
                if run.state in ENDED or stage not in homes:
                    raise ConflictError(
                        f"the stage {stage!r} of run {run_id} has ended; publish the records instead"
                    )
            inbox = run.tree.child(RunKey.REPLAYS)
            waiting = {
                pipeline.id: inbox.get(pipeline.id, list) or [] for pipeline in homes.values()
            }
            for letter in letters:
                pipeline = homes[letter["activity"]]
                waiting[pipeline.id].append((letter["activity"], letter["record"]))
                inbox.set(pipeline.id, waiting[pipeline.id])
                self._engine.log[pipeline.source].nudge()
            self._mark(letters)


def _writable(name: str) -> str:
    if name in BUILT_IN:
        raise RequestError(
            f"the stream {name!r} is Headrace's own, and nothing else may write to it"
        )
    return validate_name("stream", name)
