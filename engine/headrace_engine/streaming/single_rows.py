"""Sends the single rows of a split piece to a Python service many at a time (`kit/row_calls.py`).

This only works ahead of `invoke_operator.py`. It stores the replies and verdicts that separate calls
would have led to, under the same keys, and the operator then finds them there. Whatever is unusual,
such as an outage, a slow function or a handler that does more than give up, is left to separate calls.
"""

import asyncio
from collections import deque
from collections.abc import Callable

import msgspec
from msgspec.structs import replace

from headrace_broker.broker import Route
from headrace_broker.calls import Request
from headrace_broker.faults import FailedError, Fault, applied, outcome_after
from headrace_broker.kit import row_calls
from headrace_broker.kit.row_calls import Plan, RowResult
from headrace_dscl.elements.stages import InvokeStage
from headrace_engine.rows.tables import Table
from headrace_engine.storage.keys import PipelineKey
from headrace_engine.streaming import replies
from headrace_engine.streaming.open_calls import OpenCalls
from headrace_engine.streaming.sending import Piece, PieceRows, Sender
from headrace_engine.streaming.stage_handlers import StageHandlers, Verdict
from headrace_engine.tasks import HaltedError
from headrace_engine.workflow import service_calls
from headrace_engine.workflow.context import CALL_TIMEOUT_S, Attempt, Context

ROWS_MAX = 64
"""The most rows in one request. A crash leaves all of them with an unknown outcome."""
_TIME_MAX_S = 1.0
_TIMEOUT_SHARE = 0.1
"""Calls begin only in this first part of the stage's timeout."""


class SingleRowSender:
    """Works ahead on the single rows at the head of one batch's queue of pieces."""

    def __init__(
        self,
        stage: InvokeStage,
        handlers: StageHandlers,
        context: Context,
        rows: Table,
        sender: Sender,
        open_calls: OpenCalls,
        name_of: Callable[[int, int], str],
    ) -> None:
        self._stage = stage
        self._handlers = handlers
        self._context = context
        self._engine = context.run.engine
        self._tree = context.tree
        self._rows = rows
        self._sender = sender
        self._open = open_calls
        self._name_of = name_of
        self._has_given_up = False

    @property
    def is_usable(self) -> bool:
        """Whether the function is known to work, and to take and give its rows as JSON."""
        stage = self._stage
        if self._has_given_up or not self._sender.has_json_replies or not stage.service:
            return False
        if stage.each != "batch" or stage.replicas > 1 or not self._handlers.plain_endings:
            return False
        states = self._engine.broker.registry.balancers[stage.service].matching(stage.labels)
        for state in states:
            offer = state.endpoint.offer
            signature = offer.operations.get(stage.operation) if offer else None
            if not (state.endpoint.takes_whole_batches and signature) or signature.arrow:
                return False
        return bool(states)

    async def work_ahead(self, queue: deque[Piece], call_slots: asyncio.Semaphore) -> bool:
        """Store results for the first pieces, if they are single rows. Return whether there were any.

        They are out of the queue meanwhile, and are then put back.
        """
        if not (self._is_untried_row(queue[0]) and self.is_usable):
            return False
        pieces = [queue.popleft()]
        while len(pieces) < ROWS_MAX and queue and queue[0].start == pieces[-1].stop:
            if not self._is_untried_row(queue[0]):
                break
            pieces.append(queue.popleft())
        try:
            if len(pieces) > 2:
                async with call_slots:
                    await self._send(pieces)
        finally:
            queue.extendleft(reversed(pieces))
        return True

    def withdraw_default_verdicts(self, queue: deque[Piece]) -> None:
        """Forget the verdicts on rows that the operator has not reached, as the stage is at fault."""
        for piece in queue:
            if not self._is_row(piece):
                continue
            key = PipelineKey.VERDICT + self._name_of(piece.start, piece.stop)
            verdict = self._tree.get(key, Verdict)
            if verdict and verdict.how == "dead-letter-or-break" and not verdict.outcome:
                self._tree.drop(key)

    def _is_row(self, piece: Piece) -> bool:
        return piece.size == 1 and piece.parent_verdict is not None

    def _is_untried_row(self, piece: Piece) -> bool:
        if not self._is_row(piece):
            return False
        name = piece.name = piece.name or self._name_of(piece.start, piece.stop)
        keys = PipelineKey.REPLY + name, PipelineKey.VERDICT + name
        stored = self._tree.values.keys()
        is_new = stored.isdisjoint((*keys, *self._handlers.progress_keys(name)))
        return is_new and self._open.get(name) is None

    async def _send(self, pieces: list[Piece]) -> None:
        route = service_calls.route_of(self._stage, self._context)
        keys = [self._sender.key(piece, route) for piece in pieces]
        is_repeatable = self._sender.may_repeat("")
        if not is_repeatable:
            for piece, key in zip(pieces, keys, strict=True):
                self._open.open(piece.name, piece.start, piece.stop, "", key)
        started = self._engine.now()
        try:
            results = await self._call(route, pieces, keys)
        except HaltedError:
            self._close(pieces)
            raise
        except FailedError as error:
            self._has_given_up = True
            for piece in pieces:
                if is_repeatable:
                    piece.outcome = outcome_after(piece.outcome, error.fault)
                else:
                    self._open.attempt_failed(piece.name, "", "", error.fault)
            return
        self._has_given_up |= len(results) < len(pieces)
        packed = await self._engine.work(self._pack, pieces[0].start, results)
        self._close(pieces)
        for piece, key, result, reply in zip(pieces, keys, results, packed, strict=False):
            faults = self._record(result, route, key, started)
            if reply is None:
                self._tree.set(PipelineKey.VERDICT + piece.name, self._verdict(faults))
            else:
                self._tree.set(PipelineKey.REPLY + piece.name, reply)

    def _close(self, pieces: list[Piece]) -> None:
        for piece in pieces:
            self._open.close(piece.name)

    async def _call(self, route: Route, pieces: list[Piece], keys: list[str]) -> list[RowResult]:
        context = self._context
        timeout_s = self._handlers.timeout or CALL_TIMEOUT_S
        time_s = min(timeout_s * _TIMEOUT_SHARE, _TIME_MAX_S)
        retries = self._handlers.plain_endings["error"].retries
        parameters = {
            "plan": msgspec.to_builtins(Plan(self._stage.operation, keys, retries, time_s)),
            "parameters": await context.parameters(self._stage.parameters, context.variables.get),
        }
        rows = PieceRows(self._rows.slice(pieces[0].start, len(pieces)), context)
        request = Request(
            "invoke", row_calls.OPERATION, parameters, keys[0], context.run.trace, rows
        )
        route.patient = False
        route.ruled_out = context.frame.ruled_out
        context.run.tracker.busy += 1
        try:
            await self._engine.journal.durable(context.scope.flow.queue)
            context.scope.check()
            reply = await self._engine.broker.call(route, request, timeout_s, context)
        finally:
            context.run.tracker.busy -= 1
        return msgspec.convert(reply, list[RowResult])

    def _pack(self, start: int, results: list[RowResult]) -> list[bytes | None]:
        """Return each row's reply as it is stored. One that cannot be used becomes a fault."""
        packed: list[bytes | None] = []
        for index, result in enumerate(results, start):
            reply = None
            if result.has_succeeded:
                try:
                    reply = replies.pack_batch(result.reply, self._rows.slice(index, 1))
                except FailedError as error:
                    result.has_succeeded = False
                    result.faults.append(applied(error).fault)
            packed.append(reply)
        return packed

    def _record(self, result: RowResult, route: Route, key: str, started: float) -> list[Fault]:
        """Add a row's attempts to the run's history, and return their faults, located."""
        context = self._context
        stage = self._stage.id
        faults = []
        for number, fault in enumerate(result.faults, 1):
            attempt = Attempt(number)
            sent = replace(fault, service=route.service, endpoint=route.endpoint, key=key)
            faults.append(context.locate(sent, stage, attempt))
            context.record(stage, attempt, route, started, faults[-1], None)
        if result.has_succeeded:
            context.record(stage, Attempt(len(faults) + 1), route, started, None, None)
        context.run.history.count(stage).retries += len(faults) + result.has_succeeded - 1
        return faults

    def _verdict(self, faults: list[Fault]) -> Verdict:
        latest = faults[-1]
        ending = self._handlers.plain_endings[latest.kind]
        fault = replace(faults[0], later=latest) if len(faults) > 1 else latest
        if latest.outcome and not self._sender.may_repeat(""):
            return Verdict(ending.how, fault, ending.by, latest.outcome, latest.key)
        return Verdict(ending.how, fault, ending.by)
