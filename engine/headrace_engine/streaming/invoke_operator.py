"""The operator of an `<invoke>` stage, which sends rows to a service.

A batch goes out in pieces. A piece is a range of its rows that is sent in one call, and up to
`concurrency` calls are under way at once. A piece that fails is split (`splitting.py`), again and
again, until the rows at fault stand alone. So only those rows are skipped or become dead letters.

A piece is named by its range and a hash of its content. Its idempotency key comes from that name,
and its reply or its handlers' verdict is stored under it. So after a crash, or a change to the
document, an unchanged piece has the same key, and is not sent again if it was answered. A piece
that the service may have applied is never split, as that would change its key (`open_calls.py`).

`sending.py` makes a single attempt, and `replies.py` turns the replies back into rows.
"""

import asyncio
from collections import deque
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import xxhash
from msgspec.structs import replace

from headrace_broker.faults import FailedError, Fault
from headrace_dscl.elements.stages import InvokeStage
from headrace_dscl.network import fingerprint
from headrace_engine.rows import event_json, tables
from headrace_engine.rows.tables import Table
from headrace_engine.storage.keys import PipelineKey
from headrace_engine.streaming import replies
from headrace_engine.streaming.open_calls import (
    OpenCall,
    OpenCalls,
    dead_letter_fields,
    dead_letter_reason,
    verdict_on_orphan,
)
from headrace_engine.streaming.poison_rows import Delivery, PoisonRowDetector, RowRetryBudget
from headrace_engine.streaming.replies import RangeReply
from headrace_engine.streaming.sending import Piece, PieceRows, Sender
from headrace_engine.streaming.single_rows import SingleRowSender
from headrace_engine.streaming.splitting import FailureRate
from headrace_engine.streaming.stage_handlers import StageHandlers, StageTask, Verdict
from headrace_engine.streaming.transaction import (
    BatchTransaction,
    Changelog,
    Sequencer,
    UnknownOutcome,
)
from headrace_engine.tasks import TaskGroup
from headrace_engine.workflow.context import Attempt, Context
from headrace_engine.workflow.handlers import UNANSWERED_MAX, Circumstances

HTTP_ROWS = 1000
"""The rows in one call, unless the stage has `maxRows` or its service takes whole batches."""

_NOT_IN_REQUEST = (
    "id", "timeout", "handlers", "requirements", "explanations",
    "concurrency", "max_rows", "labels", "replicas", "repeatable",
)  # fmt: skip
"""The fields of a stage that can change without changing what it sends."""


class InvokeOperator:
    """Calls a service for each batch. It holds what the calls of successive batches share."""

    def __init__(self, stage: InvokeStage, handlers: StageHandlers) -> None:
        self.stage = stage
        self.handlers = handlers
        self.sequencer = Sequencer()
        self.detector = PoisonRowDetector()
        self.row_retries = RowRetryBudget()
        self.sends_single_rows = False
        """Whether the latest batch had many bad rows, and could send single rows together."""
        self.call_slots = asyncio.Semaphore(stage.concurrency)
        self._last_called = -1
        """The `sequence` of the newest batch that has made all its calls."""
        self._fault: Fault | None = None
        """Why some batch has failed at this stage."""

    async def process(self, changelog: Changelog, transaction: BatchTransaction) -> Changelog:
        await self.sequencer.enter(transaction.sequence, transaction.context.scope)
        changelog = transaction.with_replays(self.stage.id, changelog)
        rows = changelog.rows
        counts = transaction.count_input(self.stage.id, rows.num_rows)
        tree = transaction.context.tree.child(self.stage.id)
        calls = _BatchCalls(self, rows, transaction, replace(transaction.context, tree=tree))
        try:
            await calls.run()
            counts.streak = self.handlers.streak
            self._last_called = max(self._last_called, transaction.sequence)
            self.sequencer.leave(transaction.sequence)
            transaction.pipeline.progressed.notify_all()
            if counts.streak and rows.num_rows and PipelineKey.PASSED not in tree.values:
                await self._wait_for_next_batch(transaction)
                tree.set(PipelineKey.PASSED, True)
        except FailedError as error:
            calls.withdraw_default_verdicts()
            self._fault = error.fault
            raise
        if not rows.num_rows:
            return changelog
        return changelog.with_rows(await calls.output())

    async def _wait_for_next_batch(self, transaction: BatchTransaction) -> None:
        """Hold a batch whose last rows have failed, and fail it if the next batch breaks the stage.

        Those rows were then not at fault, and must not be committed as dead letters.
        """
        pipeline = transaction.pipeline
        if transaction.plan.stop < pipeline.end_offset:
            await pipeline.progressed.wait_for(
                lambda: (
                    self._last_called > transaction.sequence or pipeline.is_failing or pipeline.cuts
                ),
                transaction.context.scope,
            )
        if self._fault and self._last_called == transaction.sequence:
            raise FailedError(self._fault)


class _Finished(NamedTuple):
    """A piece that will be neither sent again nor split."""

    piece: Piece
    result: Any
    """Its reply as that is stored, or a `Verdict`."""


class _BatchCalls:
    """The calls of one batch at one stage: a queue of pieces, and the workers that send them."""

    def __init__(
        self, operator: InvokeOperator, rows: Table, transaction: BatchTransaction, context: Context
    ) -> None:
        """The tree of `context` is that of this stage in this batch."""
        self._operator = operator
        self._stage = operator.stage
        self._handlers = operator.handlers
        self._rows = rows
        self._transaction = transaction
        self._tree = context.tree
        self._engine = context.run.engine
        self._tasks = TaskGroup(context.scope)
        self._context = replace(context, scope=self._tasks.scope)
        self._open_calls = OpenCalls(self._tree, rows.num_rows)
        self._sender = Sender(
            self._stage, self._handlers, self._context, self._open_calls, tables.visible(rows)
        )
        self._single_rows = SingleRowSender(
            self._stage,
            self._handlers,
            self._context,
            rows,
            self._sender,
            self._open_calls,
            self._piece_name,
        )

        self._records: list[dict[str, Any]] = []
        """With `each="row"`: the rows as JSON objects."""
        self._row_hashes = b""
        self._request_digest = b""
        self._orphans: list[OpenCall] = []
        """Open calls from before a change to the document, which cannot be repeated."""

        self._queue: deque[Piece] = deque()
        self._finished: dict[int, _Finished] = {}
        """By the index of the piece's first row."""
        self._failure_rate = FailureRate(was_high=operator.sends_single_rows)
        self._sender.has_json_replies = operator.sends_single_rows
        self._workers = 0
        self._suspects = 0
        """How many workers are retrying a piece that may be a poison row."""

    async def run(self) -> None:
        """Send all rows, until each has a reply or a verdict."""
        row_count = self._rows.num_rows
        if not row_count:
            return
        self._row_hashes = await self._engine.work(replies.row_hashes, self._rows)
        self._request_digest = self._digest_request().encode()
        if self._stage.repeatable != "true":
            self._orphans = self._open_calls.orphans(self._piece_name)

        if self._stage.each == "row":
            self._records = await self._engine.work(event_json.records, self._rows)
            size = 1
        elif self._stage.each == "all":
            self._check_single_call()
            size = row_count
        else:
            size = self._rows_per_call()
        starts = range(0, row_count, size)
        self._queue.extend(Piece(start, min(start + size, row_count)) for start in starts)

        async def start_workers() -> None:
            self._add_workers()

        await self._tasks.run(start_workers)
        self._operator.sends_single_rows = (
            self._failure_rate.is_high and self._single_rows.is_usable
        )

    def _check_single_call(self) -> None:
        """Raise if the rows cannot go out in the one call that `each="all"` asks for."""
        if tables.IDENTITY in self._rows.column_names:
            message = 'each="all" takes no rows that can be revised'
            hint = "write them to a file, and read that"
            raise FailedError(Fault("error", message, hint, activity=self._stage.id))
        if self._orphans:
            raise FailedError(verdict_on_orphan(self._orphans[0], self._stage.id).fault)

    def _rows_per_call(self) -> int:
        """Return the size of the first pieces. It is stored, so that a crash changes no key."""
        if stored := self._tree.get(PipelineKey.CALL_SIZE, int):
            return stored
        stage = self._stage
        takes_all = self._engine.broker.takes_whole_batches(stage.service, stage.labels)
        default: int = self._rows.num_rows if takes_all else HTTP_ROWS
        size = stage.max_rows or default
        self._tree.set(PipelineKey.CALL_SIZE, size)
        return size

    def _digest_request(self) -> str:
        """Return a digest of all that goes into a request, apart from the values of the rows."""
        parameters = self._stage.parameters
        names = [name for each in parameters if each.expr for name in each.expr.names]
        names += [each.variable for each in parameters]
        values = [self._transaction.variables.get(name) for name in names]
        declaration = fingerprint(self._stage, _NOT_IN_REQUEST)
        return self._context.key(declaration, values, tables.visible(self._rows))

    def _piece_name(self, start: int, stop: int) -> str:
        hashes = self._row_hashes[start * replies.HASH_BYTES : stop * replies.HASH_BYTES]
        return f"{start}-{stop} {xxhash.xxh3_128_hexdigest(self._request_digest + hashes)}"

    def withdraw_default_verdicts(self) -> None:
        """The stage is at fault and not these rows, so give them another chance on resuming."""
        self._single_rows.withdraw_default_verdicts(self._queue)
        for piece, result in self._finished.values():
            if isinstance(result, Verdict) and result.how == "dead-letter-or-break":
                self._tree.drop(PipelineKey.VERDICT + piece.name)

    # The workers.

    @property
    def _workers_max(self) -> int:
        """A worker that is held by a suspect does not count against `concurrency`, because only
        other rows can show whether it is the suspect or the service that is at fault."""
        return self._stage.concurrency + self._suspects

    def _add_workers(self) -> None:
        for _ in range(min(self._workers_max - self._workers, len(self._queue))):
            self._workers += 1
            self._tasks.spawn(self._work_through_queue)
        if self._suspects and not self._queue:
            # This batch has no other rows to try, so let the next batch try some.
            self._operator.sequencer.leave(self._transaction.sequence)

    async def _work_through_queue(self) -> None:
        detector = self._operator.detector
        while self._queue and self._workers <= self._workers_max:
            slots = self._operator.call_slots
            if not self._orphans and await self._single_rows.work_ahead(self._queue, slots):
                self._add_workers()
            piece = self._queue.popleft()
            piece.name = self._piece_name(piece.start, piece.stop)
            if self._records:
                piece.row = self._records[piece.start]
            delivery = detector.begin(piece.evidence_from)
            result = await self._result_of(piece, delivery)
            if isinstance(result, Verdict):
                detector.dismiss(delivery)
                self._split_or_give_up(piece, result)
            else:
                delivery.succeeded = True
                self._finished[piece.start] = _Finished(piece, result)
                self._handlers.record_success()
                self._operator.row_retries.record_success()
                self._failure_rate.record_success(piece.size)
        self._workers -= 1
        self._add_workers()

    def _split_or_give_up(self, piece: Piece, verdict: Verdict) -> None:
        is_single_call = self._stage.each == "all"
        if is_single_call and verdict.how in ("split", "dead-letter-or-break"):
            self._tree.drop(PipelineKey.VERDICT + piece.name)
            raise FailedError(verdict.fault)  # Its parts would give other answers.
        if piece.size == 1 or is_single_call or verdict.outcome:
            self._finished[piece.start] = _Finished(piece, verdict)
            # One row may keep a whole call unanswered, but a wrong reply is wrong for them all.
            failed_rows = piece.size if verdict.outcome == "applied" else 1
            self._handlers.record_failure(verdict, failed_rows)
            self._failure_rate.record_failed_row()
            return
        self._sender.splits += 1
        cuts = [piece.start + piece.size * n // verdict.parts for n in range(verdict.parts + 1)]
        evidence_from = self._operator.detector.count
        parts = [Piece(start, stop, verdict, evidence_from) for start, stop in pairwise(cuts)]
        self._queue.extendleft(reversed(parts))
        self._add_workers()

    # One piece.

    async def _result_of(self, piece: Piece, delivery: Delivery) -> Any:
        """Return a piece's reply or verdict. Send the piece only if neither is stored."""
        reply_key = PipelineKey.REPLY + piece.name
        verdict_key = PipelineKey.VERDICT + piece.name
        reply = self._tree.get(reply_key, dict if self._records else bytes)
        if reply is not None:
            return reply
        if verdict := self._tree.get(verdict_key, Verdict):
            return verdict
        if self._orphans and (verdict := self._verdict_from_orphans(piece)):
            return verdict

        result = await self._deliver(piece, delivery)
        if not isinstance(result, Verdict):
            self._open_calls.close(piece.name)
            self._tree.set(reply_key, result)
            return result
        if call := self._open_calls.get(piece.name):
            result = replace(result, outcome=call.outcome, key=call.key)
        parts = self._failure_rate.parts_for(piece.size, self._single_rows.is_usable)
        result = replace(result, parts=parts)
        self._tree.set(verdict_key, result)
        return result

    def _verdict_from_orphans(self, piece: Piece) -> Verdict | None:
        """Give up on a piece that lies within an orphaned call, and halve one that overlaps it."""
        if self._open_calls.get(piece.name):
            return None
        for call in self._orphans:
            if call.start < piece.stop and piece.start < call.stop:
                verdict = verdict_on_orphan(call, self._stage.id)
                is_within = call.start <= piece.start and piece.stop <= call.stop
                return verdict if is_within else replace(verdict, how="split", outcome="")
        return None

    def _is_indivisible(self, piece: Piece) -> bool:
        """Whether a piece is a single row, or must stay whole because it has an open call."""
        if piece.size == 1:
            return True
        return self._stage.each != "all" and self._open_calls.get(piece.name) is not None

    async def _deliver(self, piece: Piece, delivery: Delivery) -> Any:
        """Send a piece under the stage's handlers, and return its reply or their verdict."""
        parent = piece.parent_verdict
        rows = None
        if not self._records:
            rows = PieceRows(self._rows.slice(piece.start, piece.size), self._context)
        unanswered = 0
        others_succeed = False
        is_suspect = False
        was_denied_alternative = False
        was_refused = False

        def circumstances() -> Circumstances:
            call = self._open_calls.get(piece.name)
            return Circumstances(
                lone=self._is_indivisible(piece),
                isolating=parent is not None,
                others_succeed=others_succeed,
                is_applied=call is not None and call.outcome == "applied",
            )

        async def send(wanted_target: str, attempt: Attempt) -> Any:
            nonlocal unanswered, others_succeed, is_suspect, was_denied_alternative, was_refused
            if attempt.is_retry and was_refused and self._operator.row_retries.take():
                attempt = replace(attempt, is_retry=False)  # The service's budget is not charged.
            target = self._sender.target_for(piece, wanted_target)
            if target != wanted_target:
                was_denied_alternative = True
            try:
                async with self._operator.call_slots:
                    others_succeed = self._operator.detector.others_succeed(delivery)
                    return await self._sender.attempt(piece, rows, target, attempt)
            except FailedError as error:
                fault = self._context.locate(error.fault, self._stage.id, attempt)
                if was_denied_alternative and self._open_calls.get(piece.name):
                    # Its service may never be back, and later rows can take the alternative.
                    fault = replace(fault, unanswered=True)
                was_refused = fault.kind in ("error", "rejected") and not fault.unanswered
                if fault.unanswered:
                    unanswered += 1
                strikes = 1 if parent else UNANSWERED_MAX
                if not is_suspect and unanswered >= strikes and self._is_indivisible(piece):
                    is_suspect = True
                    self._suspects += 1
                    self._add_workers()
                raise FailedError(fault) from None

        try:
            is_being_handled = self._tree.values.keys() & self._handlers.progress_keys(piece.name)
            if is_being_handled:
                self._sender.reopen_released_call(piece)
            elif parent and not self._is_indivisible(piece):
                # A part that fails just as its parent did is split again, with no retries.
                try:
                    return await send("", Attempt(waits_for_endpoint=False))
                except FailedError as error:
                    may_split = not (self._is_indivisible(piece) or self._orphans)
                    if may_split and _is_same_failure(error.fault, parent):
                        return parent
            task = StageTask(piece.name, partial(send, ""), send, circumstances)
            return await self._handlers.run(task, self._context)
        finally:
            if is_suspect:
                self._suspects -= 1

    # The result.

    async def output(self) -> Table:
        """Return the rows that the stage passes on, and make dead letters of those given up on."""
        transaction = self._transaction
        stage = self._stage.id
        passed: list[RangeReply] = []
        dead: dict[int, Verdict] = {}
        for start in sorted(self._finished):
            piece, result = self._finished[start]
            if not isinstance(result, Verdict):
                passed.append(RangeReply(start, piece.stop, result))
            elif result.how == "skip":
                rows = self._rows.slice(start, piece.size)
                if self._handlers.skip(rows, result, transaction).num_rows:
                    passed.append(RangeReply(start, piece.stop, None))
            else:
                dead |= dict.fromkeys(range(start, piece.stop), result)
                if result.outcome in ("sent", "unknown"):
                    transaction.unknown_outcomes.append(UnknownOutcome(stage, result.key))
        if dead:
            reasons = [dead_letter_reason(verdict) for verdict in dead.values()]
            fields = [dead_letter_fields(verdict) for verdict in dead.values()]
            transaction.dead_letter(stage, self._rows.take(list(dead)), reasons, fields)

        counts = transaction.counts[stage]
        if self._records:
            counts.passed += sum(each.reply is not None for each in passed)
            return await self._engine.work(replies.merge_rows, self._rows, self._records, passed)
        return await self._engine.work(replies.join_batches, self._rows, passed, counts)


def _is_same_failure(fault: Fault, parent: Verdict) -> bool:
    cause = parent.fault.later or parent.fault
    return fault.kind == cause.kind and fault.unanswered == cause.unanswered
