"""The stage that calls a service.

A batch goes out in pieces, each a range of its rows. A piece that fails is halved until the rows
at fault stand alone. A piece is named by its range and its content, and its reply or verdict is
recorded under that name. So after a crash, or a change to the document, a piece that is the same
has the same key, and is not sent again if it was answered. One that the service may have applied
stays whole, and keeps its key (`open_calls.py`).
"""

import asyncio
from collections import deque
from functools import partial
from typing import Any

import xxhash
from msgspec.structs import replace

from headrace_broker.faults import FailedError, Fault
from headrace_dscl.elements.stages import InvokeStage
from headrace_dscl.network import fingerprint
from headrace_engine.rows import jsonrows, tables
from headrace_engine.rows.tables import Table
from headrace_engine.storage.keys import PipelineKey
from headrace_engine.streaming import replies
from headrace_engine.streaming.guards import Guards, Task, Verdict
from headrace_engine.streaming.open_calls import (
    OpenCall,
    OpenCalls,
    call_fields,
    reason_for,
    verdict_on_orphan,
)
from headrace_engine.streaming.poison_rows import PoisonRowDetector, Trial
from headrace_engine.streaming.sending import Piece, PieceRows, Sender
from headrace_engine.streaming.transaction import BatchTransaction, Flow, Sequencer
from headrace_engine.tasks import TaskGroup
from headrace_engine.workflow.context import Attempt, Context
from headrace_engine.workflow.handlers import STRIKES, Circumstances
from headrace_engine.workflow.sagas import OUTCOME_UNKNOWN

HTTP_ROWS = 1000


class Calling:
    def __init__(self, stage: InvokeStage, guards: Guards) -> None:
        self.stage, self.guards = stage, guards
        self.sequencer, self.witnesses = Sequencer(), PoisonRowDetector()
        self.calls = asyncio.Semaphore(stage.concurrency)
        self._called = -1
        self._fault: Fault | None = None

    async def process(self, flow: Flow, work: BatchTransaction) -> Flow:
        await self.sequencer.enter(work.number, work.context.scope)
        flow = work.with_replays(self.stage.id, flow)
        counts = work.enter(self.stage.id, flow.rows.num_rows)
        tree = work.context.tree.child(self.stage.id)
        batch = _Batch(self, flow.rows, work, replace(work.context, tree=tree))
        try:
            await batch.call()
            counts.streak, self._called = self.guards.streak, max(self._called, work.number)
            self.sequencer.leave(work.number)
            work.line.news.notify_all()
            if counts.streak and flow.rows.num_rows and PipelineKey.PASSED not in tree.values:
                await self._hear_next_batch(work)
                tree.set(PipelineKey.PASSED, True)
        except FailedError as error:
            batch.pardon()
            self._fault = error.fault
            raise
        return flow.then(await batch.assemble()) if flow.rows.num_rows else flow

    async def _hear_next_batch(self, work: BatchTransaction) -> None:
        """A batch's last rows have failed. If the next batch breaks the stage, they were not at fault."""
        line = work.line
        if work.cut.stop < line.end:
            await line.news.wait_for(
                lambda: self._called > work.number or line.failing, work.context.scope
            )
        if self._fault and self._called == work.number:
            raise FailedError(self._fault)


class _Batch:
    def __init__(
        self, owner: Calling, rows: Table, work: BatchTransaction, context: Context
    ) -> None:
        self._owner, self._stage, self._guards = owner, owner.stage, owner.guards
        self._rows, self._work, self._tree = rows, work, context.tree
        self._branches = TaskGroup(context.scope)
        self._context = replace(context, scope=self._branches.scope)
        self._engine = context.run.engine
        self._records: list[dict[str, Any]] = []
        self._contents = self._salt = b""
        self._todo: deque[Piece] = deque()
        self._ends: dict[int, tuple[Piece, Any]] = {}
        """By its start: each piece that is whole at the end, and its reply or verdict."""
        self._lanes = 0
        self._suspects = 0
        self._open = OpenCalls(self._tree, rows.num_rows)
        self._orphans: list[OpenCall] = []
        self._sender = Sender(self._stage, self._guards, self._context, self._open)

    async def call(self) -> None:
        if not (count := self._rows.num_rows):
            return
        self._contents = await self._engine.work(replies.row_hashes, self._rows)
        self._salt = self._sent_besides().encode()
        if self._stage.repeatable != "true":
            self._orphans = self._open.orphans(self._name)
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
            if self._orphans:
                raise FailedError(verdict_on_orphan(self._orphans[0], self._stage.id).fault)
            size = count
        elif (size := self._tree.get(PipelineKey.CALL_SIZE, int) or 0) == 0:
            whole = self._engine.broker.takes_whole_batches(self._stage.service, self._stage.labels)
            self._tree.set(
                PipelineKey.CALL_SIZE,
                size := self._stage.max_rows or (count if whole else HTTP_ROWS),
            )
        self._todo.extend(Piece(start, min(start + size, count)) for start in range(0, count, size))

        async def start() -> None:
            self._staff()

        await self._branches.run(start)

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
                "repeatable",
            ),
        )
        return self._context.key(
            said, [values.get(name) for name in names], tables.visible(self._rows)
        )

    def _name(self, start: int, stop: int) -> str:
        content = self._contents[start * replies.HASH_BYTES : stop * replies.HASH_BYTES]
        return f"{start}-{stop} {xxhash.xxh3_128_hexdigest(self._salt + content)}"

    def pardon(self) -> None:
        """The stage is at fault and not these rows, so they get another chance on resuming."""
        for piece, end in self._ends.values():
            if isinstance(end, Verdict) and end.how == "dead-letter-or-break":
                self._tree.drop(PipelineKey.VERDICT + piece.name)

    def _staff(self) -> None:
        """Keep a lane for each call that may be under way. One held by a suspect does not count:
        only other rows can show whether it is those rows or the service that is at fault."""
        for _ in range(
            min(self._stage.concurrency + self._suspects - self._lanes, len(self._todo))
        ):
            self._lanes += 1
            self._branches.spawn(self._lane)
        if self._suspects and not self._todo:
            self._owner.sequencer.leave(self._work.number)

    async def _lane(self) -> None:
        witnesses = self._owner.witnesses
        while self._todo and self._lanes <= self._stage.concurrency + self._suspects:
            piece = self._todo.popleft()
            piece.name = self._name(piece.start, piece.stop)
            if self._records:
                piece.row = self._records[piece.start]
            trial = witnesses.begin(piece.since)
            end = await self._settle(piece, trial)
            if not isinstance(end, Verdict):
                trial.succeeded, self._ends[piece.start] = True, (piece, end)
                self._guards.succeeded()
                continue
            witnesses.dismiss(trial)
            if self._stage.each == "all" and end.how in ("split", "dead-letter-or-break"):
                self._tree.drop(PipelineKey.VERDICT + piece.name)
                raise FailedError(end.fault)  # Its parts would give other answers.
            if piece.stop - piece.start == 1 or self._stage.each == "all" or end.outcome:
                self._ends[piece.start] = piece, end
                # One row may keep a whole call unanswered, but a wrong reply is wrong for them all.
                is_applied = end.outcome == "applied"
                self._guards.failed(end, piece.stop - piece.start if is_applied else 1)
            else:
                middle = (piece.start + piece.stop) // 2
                for start, stop in (middle, piece.stop), (piece.start, middle):
                    self._todo.appendleft(Piece(start, stop, parent=end, since=witnesses.count))
                self._staff()
        self._lanes -= 1
        self._staff()

    async def _settle(self, piece: Piece, trial: Trial) -> Any:
        """A piece's reply or verdict, from the record if it is there."""
        tree = self._tree
        end: Any = tree.get(PipelineKey.REPLY + piece.name, dict if self._records else bytes)
        if end is None and (end := tree.get(PipelineKey.VERDICT + piece.name, Verdict)) is None:
            if self._orphans and (verdict := self._beside_orphans(piece)):
                return verdict
            end = await self._try(piece, trial)
            if not isinstance(end, Verdict):
                self._open.close(piece.name)
            elif call := self._open.get(piece.name):
                end = replace(end, outcome=call.outcome, key=call.key)
            prefix = PipelineKey.VERDICT if isinstance(end, Verdict) else PipelineKey.REPLY
            tree.set(prefix + piece.name, end)
        return end

    def _beside_orphans(self, piece: Piece) -> Verdict | None:
        """Set aside a piece that lies within an orphaned call, and halve one that overlaps it."""
        if self._open.get(piece.name):
            return None
        for call in self._orphans:
            if call.start < piece.stop and piece.start < call.stop:
                verdict = verdict_on_orphan(call, self._stage.id)
                is_within = call.start <= piece.start and piece.stop <= call.stop
                return verdict if is_within else replace(verdict, how="split", outcome="")
        return None

    async def _try(self, piece: Piece, trial: Trial) -> Any:
        parent = piece.parent
        rows = (
            None
            if self._records
            else PieceRows(self._rows.slice(piece.start, piece.stop - piece.start), self._context)
        )
        unanswered, others_succeed, suspect = 0, False, False
        is_kept_from_alternative = False

        def is_lone() -> bool:
            is_open = self._stage.each != "all" and self._open.get(piece.name) is not None
            return is_open or piece.stop - piece.start == 1

        def circumstances() -> Circumstances:
            call = self._open.get(piece.name)
            is_applied = call is not None and call.outcome == "applied"
            return Circumstances(is_lone(), parent is not None, others_succeed, is_applied)

        async def send(target: str, attempt: Attempt) -> Any:
            nonlocal unanswered, others_succeed, suspect, is_kept_from_alternative
            if (allowed := self._sender.target_for(piece, target)) != target:
                target = allowed
                is_kept_from_alternative = True
            try:
                async with self._owner.calls:
                    others_succeed = self._owner.witnesses.others_succeed(trial)
                    return await self._sender.attempt(piece, rows, target, attempt)
            except FailedError as error:
                fault = self._context.locate(error.fault, self._stage.id, attempt)
                if is_kept_from_alternative and self._open.get(piece.name):
                    # Its service may never be back, and later rows can take the alternative.
                    fault = replace(fault, unanswered=True)
                unanswered += fault.unanswered
                if is_lone() and unanswered >= (1 if parent else STRIKES) and not suspect:
                    suspect = True
                    self._suspects += 1
                    self._staff()
                raise FailedError(fault) from None

        try:
            if self._tree.values.keys() & self._guards.keys(piece.name):
                self._sender.open_from_handler(piece)
            elif parent and not is_lone():
                # On the way down to the rows at fault, the same failure needs no second opinion.
                try:
                    return await send("", Attempt(patient=False))
                except FailedError as error:
                    cause = parent.fault.later or parent.fault
                    is_same = (error.fault.kind, error.fault.unanswered) == (
                        cause.kind,
                        cause.unanswered,
                    )
                    if is_same and not (is_lone() or self._orphans):
                        return parent
            task = Task(piece.name, partial(send, ""), send, circumstances)
            return await self._guards.run(task, self._context)
        finally:
            self._suspects -= suspect

    def _report_unknown(self, verdict: Verdict) -> None:
        """Raise one alert for the stage. Each dead letter has the key of its own call."""
        run = self._context.run
        message = (
            f"{run.network.name}: {self._stage.id} has made dead letters of rows that its service"
            f" may have applied, the first under the Idempotency-Key {verdict.key}"
        )
        key = {"run": run.id, "activity": self._stage.id}
        self._engine.incidents.report(OUTCOME_UNKNOWN, key, message, {"call": verdict.key})

    async def assemble(self) -> Table:
        work, counts = self._work, self._work.counts[self._stage.id]
        parts: list[tuple[int, int, Any]] = []
        dead: dict[int, Verdict] = {}
        for start in sorted(self._ends):
            piece, end = self._ends[start]
            if not isinstance(end, Verdict):
                parts.append((start, piece.stop, end))
            elif end.how != "skip":
                dead |= dict.fromkeys(range(start, piece.stop), end)
                if end.outcome in ("sent", "unknown"):
                    work.on_commit.append(partial(self._report_unknown, end))
            elif self._guards.skip(self._rows[start : piece.stop], end, work).num_rows:
                parts.append((start, piece.stop, None))
        if dead:
            reasons = [reason_for(verdict) for verdict in dead.values()]
            calls = [call_fields(verdict) for verdict in dead.values()]
            work.dead_letter(self._stage.id, self._rows.take(list(dead)), reasons, calls)
        if self._records:
            counts.passed += sum(reply is not None for _, _, reply in parts)
            return await self._engine.work(replies.merge_rows, self._rows, self._records, parts)
        return await self._engine.work(replies.join_batches, self._rows, parts, counts)
