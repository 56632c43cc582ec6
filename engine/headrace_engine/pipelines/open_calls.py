"""The calls of a batch that a service may have applied, and that have no result.

While a piece of a batch has such a call, its rows go out under no other key: the piece is not
halved, an alternative gets the same key, and it is not sent again if a new document changes its body.
"""

from collections.abc import Callable

from msgspec import Struct
from msgspec.structs import replace

from headrace_broker.faults import Fault, Outcome, outcome_after
from headrace_engine.pipelines.guards import Verdict
from headrace_engine.place import Place
from headrace_engine.store.keys import PipelineKey

OUTCOME_UNKNOWN_REASON = "outcome unknown"
APPLIED_REASON = "applied"
"""With these begin the reasons of dead letters that a replay could apply a second time."""


class OpenCall(Struct, frozen=True):
    start: int
    stop: int
    batch_rows: int
    target: str
    """The alternative that the rows went to, or nothing for the stage's own service."""
    key: str
    outcome: Outcome = "sent"
    is_shared: bool = False
    """Another service may have applied it too, so no one refusal settles it."""


class OpenCalls:
    """The durable record of one batch's open calls at one stage."""

    def __init__(self, place: Place, batch_rows: int) -> None:
        self._place = place.child(PipelineKey.OPEN_CALLS)
        self._batch_rows = batch_rows

    def get(self, piece: str) -> OpenCall | None:
        return self._place.get(piece, OpenCall)

    def open(
        self, piece: str, start: int, stop: int, target: str, key: str, outcome: Outcome = "sent"
    ) -> None:
        self._place.set(piece, OpenCall(start, stop, self._batch_rows, target, key, outcome))

    def attempt_failed(self, piece: str, target: str, earlier: Outcome, fault: Fault) -> None:
        call = self.get(piece)
        assert call
        outcome = outcome_after(earlier, fault)
        if target != call.target and outcome_after("", fault):
            call = replace(call, is_shared=True)
        if target != call.target or call.is_shared:
            outcome = outcome or call.outcome
        if outcome:
            self._place.set(piece, replace(call, outcome=outcome, key=call.key or fault.key))
        else:
            self.close(piece)

    def close(self, piece: str) -> None:
        self._place.drop(piece)

    def orphans(self, name_of: Callable[[int, int], str]) -> list[OpenCall]:
        """Return the calls that cannot be repeated, as their rows would now have another key.

        If the batch has changed in size, any of its rows may have been in such a call.
        """
        found = []
        for piece in list(self._place.values):
            call = self.get(piece)
            assert call
            if name_of(call.start, call.stop) == piece:
                continue
            if call.batch_rows != self._batch_rows:
                call = replace(call, start=0, stop=self._batch_rows)
            found.append(call)
        return found


def verdict_on_orphan(call: OpenCall, stage: str) -> Verdict:
    message = "the document has changed a call that may have been applied"
    hint = 'repeatable="true" lets its rows go out again'
    fault = Fault("error", message, hint, activity=stage, outcome=call.outcome, key=call.key)
    return Verdict("dead-letter", fault, stage, call.outcome, call.key)


def reason_for(verdict: Verdict) -> str:
    """Return the reason of the dead letters that a verdict makes."""
    fault = verdict.fault.later or verdict.fault
    reason = f"{fault} ({fault.hint})" if fault.hint and not fault.status else str(fault)
    if not verdict.outcome:
        return reason
    mark = APPLIED_REASON if verdict.outcome == "applied" else OUTCOME_UNKNOWN_REASON
    return f"{mark} (Idempotency-Key {verdict.key}): {reason}"


def may_have_been_applied(reason: str) -> bool:
    """Whether a dead letter with this reason was in an open call."""
    return reason.startswith((f"{OUTCOME_UNKNOWN_REASON} (", f"{APPLIED_REASON} ("))
