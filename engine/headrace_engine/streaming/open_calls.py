"""Open calls: those of a batch that a service may have applied, and that have no result.

A call is recorded as open before it is sent, and closed when its outcome is known. While a piece of
a batch has an open call, its rows must go out under no other idempotency key, or the service might
apply them twice. So the piece is not halved, and an alternative service gets the same key.

If a new version of the document changes what would be sent, the call is an *orphan*: it cannot be
repeated, and its rows become dead letters that carry its key.
"""

from collections.abc import Callable, Iterator

from msgspec import Struct
from msgspec.structs import replace

from headrace_broker.faults import Fault, Outcome, outcome_after
from headrace_engine.storage.keys import PipelineKey, StepKey
from headrace_engine.storage.state_tree import StateTree
from headrace_engine.streaming.stage_handlers import Verdict
from headrace_engine.workflow.run import Run
from headrace_engine.workflow.sagas import OUTCOME_UNKNOWN


class OpenCall(Struct, frozen=True):
    """A call that has gone out, or is about to, and whose outcome is not settled."""

    start: int
    stop: int
    """The call has the batch's rows from `start` up to, but not including, this index."""
    batch_rows: int
    """How many rows the batch had at this stage."""
    target: str
    """The alternative that the rows went to, or empty for the stage's own service."""
    key: str
    """Its idempotency key."""
    outcome: Outcome = "sent"
    is_shared: bool = False
    """Another service may have applied it too, so no one refusal settles it."""


class OpenCalls:
    """The durable record of one batch's open calls at one stage, by the name of the piece."""

    def __init__(self, tree: StateTree, batch_rows: int) -> None:
        self._tree = tree.child(PipelineKey.OPEN_CALLS)
        self._batch_rows = batch_rows

    def get(self, piece: str) -> OpenCall | None:
        return self._tree.get(piece, OpenCall)

    def open(
        self, piece: str, start: int, stop: int, target: str, key: str, outcome: Outcome = "sent"
    ) -> None:
        self._tree.set(piece, OpenCall(start, stop, self._batch_rows, target, key, outcome))

    def attempt_failed(self, piece: str, target: str, earlier: Outcome, fault: Fault) -> None:
        """Update a call after a failed attempt, and close it if no service can have applied it."""
        call = self.get(piece)
        assert call
        outcome = outcome_after(earlier, fault)
        if target != call.target and outcome_after("", fault):
            call = replace(call, is_shared=True)
        if target != call.target or call.is_shared:
            outcome = outcome or call.outcome
        if outcome:
            self._tree.set(piece, replace(call, outcome=outcome, key=call.key or fault.key))
        else:
            self.close(piece)

    def close(self, piece: str) -> None:
        self._tree.drop(piece)

    def orphans(self, name_of: Callable[[int, int], str]) -> list[OpenCall]:
        """Return the calls that cannot be repeated, as their rows would now have another key.

        `name_of` gives the name that a range of rows has now.
        If the batch has changed in size, any of its rows may have been in such a call.
        """
        found = []
        for piece in list(self._tree.values):
            call = self.get(piece)
            assert call
            if name_of(call.start, call.stop) == piece:
                continue
            if call.batch_rows != self._batch_rows:
                call = replace(call, start=0, stop=self._batch_rows)
            found.append(call)
        return found


def verdict_on_orphan(call: OpenCall, stage: str) -> Verdict:
    """Return the verdict that makes dead letters of an orphaned call's rows."""
    message = "the document has changed a call that may have been applied"
    hint = 'repeatable="true" lets its rows go out again'
    fault = Fault("error", message, hint, activity=stage, outcome=call.outcome, key=call.key)
    return Verdict("dead-letter", fault, stage, call.outcome, call.key)


def dead_letter_reason(verdict: Verdict) -> str:
    """Return the reason of the dead letters that a verdict makes."""
    fault = verdict.fault.later or verdict.fault
    reason = f"{fault} ({fault.hint})" if fault.hint and not fault.status else str(fault)
    if not verdict.outcome:
        return reason
    mark = "applied" if verdict.outcome == "applied" else "outcome unknown"
    return f"{mark} (Idempotency-Key {verdict.key}): {reason}"


def dead_letter_fields(verdict: Verdict) -> dict[str, str]:
    """Return the extra fields of a dead letter whose replay could apply its row a second time."""
    if not verdict.outcome:
        return {}
    outcome = "applied" if verdict.outcome == "applied" else "unknown"
    return {"outcome": outcome, "idempotency_key": verdict.key}


def in_flight(pipeline_tree: StateTree) -> Iterator[tuple[str, OpenCall]]:
    """Yield the open calls of all a pipeline's batches, each after the id of its stage."""
    for batch in pipeline_tree.walk():  # The parts of a batch have branches of their own.
        for stage, tree in batch.children.items():
            if calls := tree.children.get(PipelineKey.OPEN_CALLS):
                stored = (calls.get(piece, OpenCall) for piece in list(calls.values))
                yield from ((stage, call) for call in stored if call)


def report_unknown_outcome(run: Run, stage: str, idempotency_key: str) -> None:
    """Report dead letters whose rows a service may have applied.

    A stage has only one such incident at a time. Each dead letter has the key of its own call.
    """
    message = (
        f"{run.network.name}: {stage} has made dead letters of rows that its service"
        f" may have applied, the first under the Idempotency-Key {idempotency_key}"
    )
    key = {"run": run.id, "activity": stage}
    run.engine.incidents.report(OUTCOME_UNKNOWN, key, message, {"call": idempotency_key})


def report_abandoned(run: Run) -> None:
    """Report the open calls of a cancelled run's pipelines that have `start="last-run"`.

    The document's next run reads the same events again, and its calls have other keys.
    """
    for pipeline in run.network.pipelines:
        tree = run.tree.children.get(StepKey.INSIDE + pipeline.id)
        if not (tree and pipeline.start == "last-run"):
            continue
        for stage, call in in_flight(tree):
            message = (
                f"{run.network.name} was cancelled while the outcome of a call of {stage} was unknown,"
                f" and its next run will send those rows again; ask the service about the"
                f" Idempotency-Key {call.key}"
            )
            key = {"run": run.id, "activity": stage, "call": call.key}
            run.engine.incidents.report(OUTCOME_UNKNOWN, key, message, {})
