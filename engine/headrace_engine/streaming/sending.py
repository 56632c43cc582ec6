"""Makes one attempt at a piece of a batch: builds the request, tracks the open call, checks the reply.

The *target* of an attempt is the service or workflow that a handler has named as an alternative.
It is the empty text for the stage's own service.

Finding the rows at fault in a batch takes several calls for each of them, so the calls for a split
piece are kept cheap. Small ones are encoded on the event loop. And if the target needs no record of
open calls, they wait for the disk only until the split is stored, as their keys depend on no more.
"""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import pyarrow as pa
from msgspec import Struct

from headrace_broker.broker import Route
from headrace_broker.calls import Request
from headrace_broker.faults import FailedError, Outcome, applied, outcome_after
from headrace_broker.transports.local import LOCAL
from headrace_dscl.elements.stages import InvokeStage
from headrace_dscl.expressions import paths
from headrace_engine.rows import event_json, tables
from headrace_engine.rows.tables import Table
from headrace_engine.streaming import replies
from headrace_engine.streaming.open_calls import OpenCalls
from headrace_engine.streaming.stage_handlers import StageHandlers, Verdict
from headrace_engine.tasks import HaltedError
from headrace_engine.workers import SMALL_BYTES
from headrace_engine.workflow import service_calls, subworkflows
from headrace_engine.workflow.attempts import HandlerProgress
from headrace_engine.workflow.context import Attempt, Context
from headrace_engine.workflow.interpreter import execute

_INLINE_VALUES = 256
"""With this few values, rows take less time to encode than to hand to a thread."""


class PieceRows:
    """The rows of a piece as the broker takes them: as a table, or as JSON that is made on demand."""

    def __init__(self, rows: Table, context: Context) -> None:
        self.with_hidden_columns = rows
        self.table = rows.select(tables.visible(rows))
        self._engine = context.run.engine
        self._json = b""
        self._is_small = _is_small_table(rows)

    async def json(self) -> bytes:
        if not self._json:
            self._json = await self._work(self._is_small, event_json.json_array)
        return self._json

    async def pack_reply(self, reply: Any) -> bytes:
        """Check the reply to these rows, and return it as it is stored."""
        is_small = self._is_small and _is_small_reply(reply)
        return await self._work(is_small, partial(replies.pack_batch, reply))

    async def _work(self, is_inline: bool, job: Callable[[Table], bytes]) -> bytes:
        if is_inline:
            return job(self.with_hidden_columns)
        return await self._engine.work(job, self.with_hidden_columns)


def _is_small_table(table: Table) -> bool:
    is_few = table.num_rows * table.num_columns <= _INLINE_VALUES
    return bool(is_few and table.nbytes <= SMALL_BYTES)


def _is_small_reply(reply: Any) -> bool:
    """Whether a reply is small and flat. Nested values of a frame may unpack to any size."""
    if isinstance(reply, pa.Table):
        return _is_small_table(reply) and not any(kind.num_fields for kind in reply.schema.types)
    if not isinstance(reply, list) or len(reply) > _INLINE_VALUES:
        return False
    values = [value for row in reply if isinstance(row, dict) for value in row.values()]
    is_flat = not any(isinstance(value, list | dict) for value in values[:_INLINE_VALUES])
    return is_flat and len(values) <= _INLINE_VALUES


class Piece(Struct):
    """A range of a batch's rows that goes out in one call."""

    start: int
    stop: int
    parent_verdict: Verdict | None = None
    """For a part of a piece that failed: the verdict on that piece."""
    evidence_from: int | None = None
    """For a part: how many deliveries the poison-row detector had seen when it was made."""
    name: str = ""
    """Its range and a hash of its content. It is set just before the piece is sent."""
    row: dict[str, Any] | None = None
    """With `each="row"`: the fields of its one row."""
    outcome: Outcome = ""
    """For a repeatable call, which is never open: what may have become of its attempts."""

    @property
    def size(self) -> int:
        return self.stop - self.start


class Sender:
    """Makes the attempts of one batch at one stage."""

    def __init__(
        self,
        stage: InvokeStage,
        handlers: StageHandlers,
        context: Context,
        open_calls: OpenCalls,
        columns: Collection[str],
    ) -> None:
        """`columns` are those of the batch."""
        self._columns = frozenset(columns)
        self._stage = stage
        self._handlers = handlers
        self._context = context
        self._engine = context.run.engine
        self._open = open_calls
        self._is_repeatable: dict[str, bool] = {}
        """A cache for `may_repeat`, by target."""
        self.splits = 0
        """How many pieces have been split. Their parts' keys depend on their stored verdicts."""
        self._durable_splits = 0
        self.has_json_replies = False
        """Whether the latest usable reply to rows was an array of objects."""

    def reopen_released_call(self, piece: Piece) -> None:
        """Record an open call for a piece that release 0.1.0 left unanswered.

        That release stored no open calls. But its handlers stored their faults, which have no key.
        """
        if self._open.get(piece.name) or self.may_repeat(""):
            return
        for name in self._handlers.progress_keys(piece.name):
            handling = self._context.tree.get(name, HandlerProgress)
            faults = (handling.cause, handling.cause.later) if handling else ()
            if any(fault and fault.unanswered and not fault.key for fault in faults):
                key = self.key(piece, service_calls.route_of(self._stage, self._context))
                self._open.open(piece.name, piece.start, piece.stop, "", key, "unknown")

    def may_repeat(self, target: str) -> bool:
        """Whether rows that went to this target may go out under another key."""
        if target not in self._is_repeatable:
            self._is_repeatable[target] = self._stage.repeatable == "true" or (
                target not in self._context.run.network.workflows
                and self._engine.broker.is_in_process(
                    service_calls.route_of(self._stage, self._context, target)
                )
            )
        return self._is_repeatable[target]

    def key(self, piece: Piece, route: Route) -> str:
        """Return the idempotency key of a piece that has no open call."""
        return self._context.key(piece.name, route.service, route.handle)

    def target_for(self, piece: Piece, wanted: str) -> str:
        """Return the target that is wanted, or that of the piece's open call if the key would change.

        Any service can be given an open call's key, but the calls in a workflow have their own.
        """
        call = self._open.get(piece.name)
        if call is None or self._stage.repeatable == "true":
            return wanted
        if self._is_workflow_with_calls(wanted) or self._is_workflow_with_calls(call.target):
            return call.target
        return wanted

    def _is_workflow_with_calls(self, target: str) -> bool:
        network = self._context.run.network
        if target not in network.workflows:
            return False
        parts = network.reach(network.workflows[target])
        return any(isinstance(part, service_calls.Calling | InvokeStage) for part in parts)

    async def attempt(
        self, piece: Piece, rows: PieceRows | None, target: str, attempt: Attempt
    ) -> Any:
        """Make one attempt, and return its reply as that is stored. `rows` is None for a single row.

        The call is recorded as open from before it goes out until its outcome is known.
        """
        if self._stage.repeatable == "true":
            self._open.close(piece.name)
        call = self._open.get(piece.name)
        is_workflow = target in self._context.run.network.workflows
        if call and call.key:
            key = call.key
        elif is_workflow:
            key = ""
        else:
            key = self.key(piece, service_calls.route_of(self._stage, self._context, target))
        if call is None and self.may_repeat(target):
            try:
                return await self._send(piece, rows, target, attempt, key, piece.outcome)
            except FailedError as error:
                piece.outcome = outcome_after(piece.outcome, error.fault)
                raise
        earlier = call.outcome if call else ""
        if call is None:
            self._open.open(piece.name, piece.start, piece.stop, target, key)
        try:
            return await self._send(piece, rows, target, attempt, key, earlier)
        except FailedError as error:
            if call is None and (error.fault.endpoint or "").startswith(LOCAL):
                self._open.close(piece.name)
            else:
                self._open.attempt_failed(piece.name, target, earlier, error.fault)
            raise
        except HaltedError:
            if call is None:
                self._open.close(piece.name)
            raise

    async def _send(
        self,
        piece: Piece,
        rows: PieceRows | None,
        target: str,
        attempt: Attempt,
        key: str,
        earlier: Outcome,
    ) -> Any:
        """Call the service, or run the workflow. `earlier` is the outcome of earlier attempts."""
        stage = self._stage
        context = self._context
        row = piece.row or {}

        def lookup(name: str) -> Any:
            if piece.row is not None and not name.startswith("$"):
                return paths.named_value(row, name)
            return context.variables.get(name)

        declared = await context.parameters(stage.parameters, lookup)
        parameters = row | declared
        if target in context.run.network.workflows:
            if rows:
                parameters["rows"] = await self._engine.work(
                    event_json.records, rows.with_hidden_columns
                )
            else:
                parameters = dict.fromkeys(sorted(self._columns)) | parameters
            outputs, _ = await subworkflows.run_as_fallback(
                target, piece.name, parameters, context, execute
            )
            return await self._pack(outputs.get("rows") if rows else outputs, rows)
        route = service_calls.route_of(stage, context, target)
        request = Request(
            verb="invoke",
            operation=stage.operation,
            parameters=parameters,
            key=key,
            trace=context.run.trace,
            rows=rows,
            columns=() if rows else self._columns - declared.keys(),
            port_type=stage.port_type,
            earlier=earlier,
        )
        is_key_durable = self._depends_only_on_splits(piece, target, attempt)
        if is_key_durable:
            await self._sync_splits()
        reply = await context.call(
            stage.id, route, request, self._handlers.timeout, attempt, is_key_durable=is_key_durable
        )
        assert route.chosen
        if isinstance(reply, str | None) and route.chosen.endpoint.may_only_acknowledge:
            # A mere acknowledgement passes the rows on unchanged.
            reply = rows.table if rows else None
        try:
            return await self._pack(reply, rows)
        except FailedError as error:
            raise applied(error) from None

    def _depends_only_on_splits(self, piece: Piece, target: str, attempt: Attempt) -> bool:
        """Whether this attempt needs neither an open call nor a declared handler's progress stored."""
        if piece.parent_verdict is None or self._open.get(piece.name):
            return False
        if attempt.number > 1 and self._handlers.levels:
            return False
        return self.may_repeat(target)

    async def _sync_splits(self) -> None:
        """Wait until no crash can undo a split, and send a part's rows again under its parent's key."""
        splits = self.splits
        if self._durable_splits < splits:
            await self._engine.journal.durable()
            self._durable_splits = max(self._durable_splits, splits)

    async def _pack(self, reply: Any, rows: PieceRows | None) -> Any:
        if rows:
            packed = await rows.pack_reply(reply)
            self.has_json_replies = isinstance(reply, list)
            return packed
        return replies.row_fields(reply)
