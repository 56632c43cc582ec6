"""One attempt at a piece of a batch: its request, the record of its open call, and its reply."""

from typing import Any

import msgspec
from msgspec import Struct

from headrace_broker.broker import Route
from headrace_broker.calls import Request
from headrace_broker.faults import FailedError, Outcome, applied, outcome_after
from headrace_broker.transports.local import LOCAL
from headrace_dscl.elements.stages import InvokeStage
from headrace_dscl.expressions.evaluate import field_of
from headrace_engine.rows import jsonrows, tables
from headrace_engine.rows.tables import Table
from headrace_engine.streaming import replies
from headrace_engine.streaming.guards import Guards, Verdict
from headrace_engine.streaming.open_calls import (
    OpenCalls,
)
from headrace_engine.tasks import HaltedError
from headrace_engine.workflow import service_calls, subworkflows
from headrace_engine.workflow.attempts import Handling
from headrace_engine.workflow.context import Attempt, Context


class PieceRows:
    """A piece as the broker takes it."""

    def __init__(self, rows: Table, context: Context) -> None:
        self.whole, self._context, self._json = rows, context, b""
        self.table = rows.select(tables.visible(rows))

    async def json(self) -> bytes:
        self._json = self._json or await self._context.run.engine.work(
            jsonrows.json_array, self.whole
        )
        return self._json


class Piece(Struct):
    """A range of a batch's rows that goes out in one call."""

    start: int
    stop: int
    name: str = ""
    parent: Verdict | None = None
    since: int | None = None
    """For a half: how many trials there had been when it was made."""
    row: dict[str, Any] | None = None
    """With `each="row"`, its columns."""
    outcome: Outcome = ""
    """For a repeatable call, which is never open: what may have become of it."""


class Sender:
    """Makes the calls of one batch at one stage."""

    def __init__(
        self, stage: InvokeStage, guards: Guards, context: Context, open_calls: OpenCalls
    ) -> None:
        self._stage = stage
        self._guards = guards
        self._context = context
        self._engine = context.run.engine
        self._open = open_calls
        self._is_repeatable: dict[str, bool] = {}
        """By the target of a call."""

    def open_from_handler(self, piece: Piece) -> None:
        """Release 0.1.0 kept no open calls, but its handlers kept their faults, which have no key."""
        if self._open.get(piece.name) or self._may_repeat(""):
            return
        for name in self._guards.keys(piece.name):
            handling = self._context.tree.get(name, Handling)
            faults = (handling.cause, handling.cause.later) if handling else ()
            if any(fault and fault.unanswered and not fault.key for fault in faults):
                key = self._key(piece, service_calls.route_of(self._stage, self._context))
                self._open.open(piece.name, piece.start, piece.stop, "", key, "unknown")

    def _may_repeat(self, target: str) -> bool:
        """Whether rows that went to this target may go out under another key."""
        if target not in self._is_repeatable:
            self._is_repeatable[target] = self._stage.repeatable == "true" or (
                target not in self._context.run.network.workflows
                and self._engine.broker.is_in_process(
                    service_calls.route_of(self._stage, self._context, target)
                )
            )
        return self._is_repeatable[target]

    def _key(self, piece: Piece, route: Route) -> str:
        return self._context.key(piece.name, route.service, route.handle)

    def target_for(self, piece: Piece, wanted: str) -> str:
        """Return where an attempt may go: where it is wanted, unless that would change its key.

        A service can be given an open call's key. The calls in a workflow have keys of their own.
        """
        call = self._open.get(piece.name)
        if call is None or self._stage.repeatable == "true":
            return wanted
        if self._is_workflow_with_calls(wanted) or self._is_workflow_with_calls(call.target):
            return call.target
        return wanted

    def _is_workflow_with_calls(self, target: str) -> bool:
        network = self._context.run.network
        parts = network.reach(network.workflows[target]) if target in network.workflows else ()
        return any(isinstance(part, service_calls.Calling | InvokeStage) for part in parts)

    async def attempt(
        self, piece: Piece, rows: PieceRows | None, target: str, attempt: Attempt
    ) -> Any:
        """One attempt, whose call is open from before it goes out until its outcome is known."""
        if self._stage.repeatable == "true":
            self._open.close(piece.name)
        call = self._open.get(piece.name)
        is_workflow = target in self._context.run.network.workflows
        if call and call.key:
            key = call.key
        elif is_workflow:
            key = ""
        else:
            key = self._key(piece, service_calls.route_of(self._stage, self._context, target))
        if call is None and self._may_repeat(target):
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
        alternative: str,
        attempt: Attempt,
        key: str,
        earlier: Outcome,
    ) -> Any:
        """Make the call. Gives the reply as it is recorded."""
        stage, context = self._stage, self._context
        row = piece.row or {}

        def lookup(name: str) -> Any:
            return (
                field_of(row, name)
                if row and not name.startswith("$")
                else context.variables.get(name)
            )

        parameters = row | (given := await context.parameters(stage.parameters, lookup))
        if alternative in context.run.network.workflows:
            inputs = parameters | ({"rows": msgspec.json.decode(await rows.json())} if rows else {})
            outputs, _ = await subworkflows.instead(
                alternative, piece.name, inputs, context, self._guards.execute
            )
            return await self._pack(outputs.get("rows") if rows else outputs, rows)
        route = service_calls.route_of(stage, context, alternative)
        request = Request(
            "invoke",
            stage.operation,
            parameters,
            key,
            context.run.trace,
            rows,
            row.keys() - given.keys(),
            stage.port_type,
            earlier=earlier,
        )
        reply = await context.call(stage.id, route, request, self._guards.timeout, attempt)
        assert route.member
        if isinstance(reply, str | None) and route.member.endpoint.may_only_acknowledge:
            reply = rows.table if rows else None
        try:
            return await self._pack(reply, rows)
        except FailedError as error:
            raise applied(error) from None

    async def _pack(self, reply: Any, rows: PieceRows | None) -> Any:
        if rows:
            return await self._engine.work(replies.pack_batch, reply, rows.whole)
        return replies.fields(reply)
