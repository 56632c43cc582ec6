"""The stage that calls a service.

A batch goes out in pieces, each a range of its rows. A piece that fails is halved until the rows
at fault stand alone. A piece is named by its range and its content, and its reply or verdict is
recorded under that name. So after a crash, or a change to the document, a piece that is the same
has the same key, and is not sent again if it was answered.
"""

import asyncio
from collections import deque
from functools import partial
from typing import Any

import msgspec
import xxhash
from msgspec import Struct
from msgspec.structs import replace

from headrace_broker.calls import Request
from headrace_broker.faults import FailedError, Fault
from headrace_dscl.elements.stages import InvokeStage
from headrace_dscl.expressions.evaluate import field_of
from headrace_dscl.network import fingerprint
from headrace_engine.context import Attempt, Context
from headrace_engine.control import services, workflows
from headrace_engine.handlers import STRIKES, Circumstances
from headrace_engine.pipelines import replies
from headrace_engine.pipelines.guards import Guards, Task, Verdict
from headrace_engine.pipelines.witnesses import Trial, Witnesses
from headrace_engine.pipelines.work import Flow, Turnstile, Work
from headrace_engine.rows import jsonrows, tables
from headrace_engine.rows.tables import Table
from headrace_engine.tasks import Crew

HTTP_ROWS = 1000


class Calling:
    def __init__(self, stage: InvokeStage, guards: Guards) -> None:
        self.stage, self.guards = stage, guards
        self.turnstile, self.witnesses = Turnstile(), Witnesses()
        self.calls = asyncio.Semaphore(stage.concurrency)
        self._called = -1
        self._fault: Fault | None = None

    async def process(self, flow: Flow, work: Work) -> Flow:
        await self.turnstile.enter(work.number, work.context.scope)
        flow = work.with_replays(self.stage.id, flow)
        counts = work.enter(self.stage.id, flow.rows.num_rows)
        place = work.context.place.child(self.stage.id)
        batch = _Batch(self, flow.rows, work, replace(work.context, place=place))
        try:
            await batch.call()
            counts.streak, self._called = self.guards.streak, max(self._called, work.number)
            self.turnstile.leave(work.number)
            work.line.news.ring()
            if counts.streak and flow.rows.num_rows and "passed" not in place.values:
                await self._hear_next_batch(work)
                place.set("passed", True)
        except FailedError as error:
            batch.pardon()
            self._fault = error.fault
            raise
        return flow.then(await batch.assemble()) if flow.rows.num_rows else flow

    async def _hear_next_batch(self, work: Work) -> None:
        """A batch's last rows have failed. If the next batch breaks the stage, they were not at fault."""
        line = work.line
        if work.cut.stop < line.end:
            await line.news.until(
                lambda: self._called > work.number or line.failing, work.context.scope
            )
        if self._fault and self._called == work.number:
            raise FailedError(self._fault)


class _Rows:
    """A piece as the broker takes it."""

    def __init__(self, rows: Table, context: Context) -> None:
        self.whole, self._context, self._json = rows, context, b""
        self.table = rows.select(tables.visible(rows))

    async def json(self) -> bytes:
        self._json = self._json or await self._context.run.engine.work(
            jsonrows.json_array, self.whole
        )
        return self._json


class _Piece(Struct):
    start: int
    stop: int
    name: str = ""
    parent: Verdict | None = None
    since: int | None = None
    """For a half: how many trials there had been when it was made."""


class _Batch:
    def __init__(self, owner: Calling, rows: Table, work: Work, context: Context) -> None:
        self._owner, self._stage, self._guards = owner, owner.stage, owner.guards
        self._rows, self._work, self._place = rows, work, context.place
        self._crew = Crew(context.scope)
        self._context = replace(context, scope=self._crew.scope)
        self._engine = context.run.engine
        self._records: list[dict[str, Any]] = []
        self._contents = self._salt = b""
        self._todo: deque[_Piece] = deque()
        self._ends: dict[int, tuple[_Piece, Any]] = {}
        """By its start: each piece that is whole at the end, and its reply or verdict."""
        self._lanes = 0
        self._suspects = 0

    async def call(self) -> None:
        if not (count := self._rows.num_rows):
            return
        self._contents = await self._engine.work(replies.row_hashes, self._rows)
        self._salt = self._sent_besides().encode()
        if self._stage.each == "row":
            size, self._records = 1, await self._engine.work(jsonrows.records, self._rows)
        elif self._stage.each == "all":
            if tables.IDENTITY in self._rows.column_names:
                hint = "write them to a file, and read that"
                raise FailedError(
                    Fault(
                        "error",
                        'each="all" takes no rows that can be revised',
                        hint,
                        activity=self._stage.id,
                    )
                )
            size = count
        elif (size := self._place.get("size", int) or 0) == 0:
            whole = self._engine.broker.takes_whole_batches(self._stage.service, self._stage.labels)
            self._place.set("size", size := self._stage.max_rows or (count if whole else HTTP_ROWS))
        self._todo.extend(
            _Piece(start, min(start + size, count)) for start in range(0, count, size)
        )

        async def start() -> None:
            self._staff()

        await self._crew.run(start)

    def _sent_besides(self) -> str:
        """A digest of all that goes into a request, apart from the rows."""
        stage, values = self._stage, self._work.variables
        expressions = [parameter.expr for parameter in stage.parameters if parameter.expr]
        names = [name for e in expressions for name in e.names]
        names += [parameter.variable for parameter in stage.parameters]
        said = fingerprint(
            stage,
            (
                "id",
                "timeout",
                "handlers",
                "requirements",
                "explanations",
                "concurrency",
                "max_rows",
                "labels",
                "replicas",
            ),
        )
        return self._context.key(
            said, [values.get(name) for name in names], tables.visible(self._rows)
        )

    def pardon(self) -> None:
        """The stage is at fault and not these rows, so they get another chance on resuming."""
        for piece, end in self._ends.values():
            if isinstance(end, Verdict) and end.how == "dead-letter-or-break":
                self._place.drop(f"verdict {piece.name}")

    def _staff(self) -> None:
        """Keep a lane for each call that may be under way. One held by a suspect does not count:
        only other rows can show whether it is those rows or the service that is at fault."""
        for _ in range(
            min(self._stage.concurrency + self._suspects - self._lanes, len(self._todo))
        ):
            self._lanes += 1
            self._crew.spawn(self._lane)
        if self._suspects and not self._todo:
            self._owner.turnstile.leave(self._work.number)

    async def _lane(self) -> None:
        witnesses = self._owner.witnesses
        while self._todo and self._lanes <= self._stage.concurrency + self._suspects:
            piece = self._todo.popleft()
            content = self._contents[
                piece.start * replies.HASH_BYTES : piece.stop * replies.HASH_BYTES
            ]
            piece.name = (
                f"{piece.start}-{piece.stop} {xxhash.xxh3_128_hexdigest(self._salt + content)}"
            )
            trial = witnesses.begin(piece.since)
            end = await self._settle(piece, trial)
            if not isinstance(end, Verdict):
                trial.succeeded, self._ends[piece.start] = True, (piece, end)
                self._guards.succeeded()
                continue
            witnesses.dismiss(trial)
            if self._stage.each == "all" and end.how in ("split", "dead-letter-or-break"):
                self._place.drop(f"verdict {piece.name}")
                raise FailedError(end.fault)  # Its parts would give other answers.
            if piece.stop - piece.start == 1 or self._stage.each == "all":
                self._ends[piece.start] = piece, end
                self._guards.failed(end)
            else:
                middle = (piece.start + piece.stop) // 2
                for start, stop in (middle, piece.stop), (piece.start, middle):
                    self._todo.appendleft(_Piece(start, stop, parent=end, since=witnesses.count))
                self._staff()
        self._lanes -= 1
        self._staff()

    async def _settle(self, piece: _Piece, trial: Trial) -> Any:
        """A piece's reply or verdict, from the record if it is there."""
        place = self._place
        end: Any = place.get(f"reply {piece.name}", dict if self._records else bytes)
        if end is None and (end := place.get(f"verdict {piece.name}", Verdict)) is None:
            end = await self._try(piece, trial)
            place.set(f"{'verdict' if isinstance(end, Verdict) else 'reply'} {piece.name}", end)
        return end

    async def _try(self, piece: _Piece, trial: Trial) -> Any:
        lone, parent = piece.stop - piece.start == 1, piece.parent
        rows = (
            None
            if self._records
            else _Rows(self._rows.slice(piece.start, piece.stop - piece.start), self._context)
        )
        unanswered, others_succeed, suspect = 0, False, False

        async def send(target: str, attempt: Attempt) -> Any:
            nonlocal unanswered, others_succeed, suspect
            try:
                async with self._owner.calls:
                    others_succeed = self._owner.witnesses.others_succeed(trial)
                    return await self._send(piece, rows, target, attempt)
            except FailedError as error:
                unanswered += error.fault.unanswered
                if lone and unanswered >= (1 if parent else STRIKES) and not suspect:
                    suspect = True
                    self._suspects += 1
                    self._staff()
                raise FailedError(
                    self._context.locate(error.fault, self._stage.id, attempt)
                ) from None

        try:
            if (
                parent
                and not lone
                and not self._place.values.keys() & self._guards.keys(piece.name)
            ):
                # On the way down to the rows at fault, the same failure needs no second opinion.
                try:
                    return await send("", Attempt(patient=False))
                except FailedError as error:
                    cause = parent.fault.later or parent.fault
                    if (error.fault.kind, error.fault.unanswered) == (cause.kind, cause.unanswered):
                        return parent
            task = Task(
                piece.name,
                partial(send, ""),
                send,
                lambda: Circumstances(lone, parent is not None, others_succeed),
            )
            return await self._guards.run(task, self._context)
        finally:
            self._suspects -= suspect

    async def _send(
        self, piece: _Piece, rows: _Rows | None, alternative: str, attempt: Attempt
    ) -> Any:
        """One attempt. Gives the reply as it is recorded."""
        stage, context = self._stage, self._context
        row = self._records[piece.start] if self._records else {}

        def lookup(name: str) -> Any:
            return (
                field_of(row, name)
                if row and not name.startswith("$")
                else context.variables.get(name)
            )

        parameters = row | (given := await context.parameters(stage.parameters, lookup))
        if alternative in context.run.network.workflows:
            inputs = parameters | ({"rows": msgspec.json.decode(await rows.json())} if rows else {})
            outputs, _ = await workflows.instead(
                alternative, piece.name, inputs, context, self._guards.execute
            )
            reply = outputs.get("rows") if rows else outputs
        else:
            route = services.route_of(stage, context, alternative)
            request = Request(
                "invoke",
                stage.operation,
                parameters,
                context.key(piece.name, route.service, route.handle),
                context.run.trace,
                rows,
                row.keys() - given.keys(),
                stage.port_type,
            )
            reply = await context.call(stage.id, route, request, self._guards.timeout, attempt)
        if rows:
            return await self._engine.work(replies.pack_batch, reply, rows.whole)
        return replies.fields(reply)

    async def assemble(self) -> Table:
        work, counts = self._work, self._work.counts[self._stage.id]
        parts: list[tuple[int, int, Any]] = []
        dead: dict[int, str] = {}
        for start in sorted(self._ends):
            piece, end = self._ends[start]
            if not isinstance(end, Verdict):
                parts.append((start, piece.stop, end))
            elif end.how != "skip":
                fault = end.fault.later or end.fault
                reason = (
                    f"{fault} ({fault.hint})" if fault.hint and not fault.status else str(fault)
                )
                dead |= dict.fromkeys(range(start, piece.stop), reason)
            elif self._guards.skip(self._rows[start : piece.stop], end, work).num_rows:
                parts.append((start, piece.stop, None))
        if dead:
            work.dead_letter(self._stage.id, self._rows.take(list(dead)), list(dead.values()))
        if self._records:
            counts.passed += sum(reply is not None for _, _, reply in parts)
            return await self._engine.work(replies.merge_rows, self._rows, self._records, parts)
        return await self._engine.work(replies.join_batches, self._rows, parts, counts)
