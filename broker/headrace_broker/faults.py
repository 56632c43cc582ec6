"""Failures of calls and activities, and what they say about a request's outcome.

`FailedError` carries a `Fault`, which exception handlers match by kind or status and which is
stored with the run. `NeverSentError` stays inside the broker, where it causes a failover.
"""

from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from headrace_dscl.errors import InvalidError

Kind = Literal["unavailable", "timeout", "denied", "rejected", "error", "constraint", "external"]
Outcome = Literal["", "sent", "unknown", "applied"]
"""What a service may have done with a request that has no result yet, over all its attempts.

- Empty: nothing. It never arrived, or the service said that it failed.
- `sent`: a crash may have cut an attempt off. No attempt was seen to go unanswered.
- `unknown`: an attempt went unanswered, and may have been applied or may yet be.
- `applied`: the service said that it succeeded, with a reply that cannot be used.
"""
MESSAGE_CHARS_MAX = 2000


class Fault(Struct, frozen=True, omit_defaults=True):
    """The stored record of a failure: what went wrong, where, and what to try."""

    kind: Kind
    message: str
    hint: str = ""
    status: int | None = None
    service: str | None = None
    endpoint: str | None = None
    unanswered: bool = False
    """This attempt reached an endpoint, and neither its success nor its failure came back."""
    activity: str | None = None
    turn: tuple[int, ...] = ()
    """The iteration of each loop around the activity."""
    attempt: int = 1
    later: Fault | None = None
    """How the last attempt that a handler made after this one failed."""
    also: tuple[Fault, ...] = ()
    """The faults of other parallel branches, whose calls were in flight at the time."""
    name: str | None = None
    """The name of an external exception, or the constraint that was broken."""
    value: Any = None
    """The value that came with an external exception, or a constraint's predicted risks."""
    waiver: str = ""
    """For a constraint: what `proceed` grants."""
    above: str = ""
    """The activity whose constraint has been broken from inside. Handlers below that do not see it."""
    outcome: Outcome = ""
    key: str = ""
    """The idempotency key of the call that failed."""

    def __str__(self) -> str:
        return f"{self.kind}: {self.message}"

    @property
    def warning(self) -> str:
        """A warning for whoever repeats the work that the call may have had its effect, or ""."""
        last = self.later or self
        if not last.outcome:
            return ""
        has = "has" if last.outcome == "applied" else "may have"
        return f"the service {has} applied the call, under the Idempotency-Key {last.key}"


class FailedError(Exception):
    """A failure that a document's exception handlers can catch."""

    def __init__(self, fault: Fault, retry_after_s: float = 0.0) -> None:
        super().__init__(str(fault))
        self.fault = fault
        self.retry_after_s = retry_after_s


class NeverSentError(Exception):
    """The call provably did not reach the service, so making it elsewhere is no repeat."""


def failed(
    kind: Kind, message: str, hint: str = "", status: int | None = None, retry_after_s: float = 0.0
) -> FailedError:
    """Build a `FailedError`, with the message cut to a length that can be stored."""
    # A message is stored as UTF-8, which a lone surrogate from a Python service cannot be.
    text = message[:MESSAGE_CHARS_MAX].encode(errors="replace").decode()
    return FailedError(Fault(kind, text, hint, status), retry_after_s)


def rejected(error: InvalidError) -> FailedError:
    """Turn an error about invalid input into a `rejected` failure."""
    return failed("rejected", error.message, error.hint)


def broken(how: str) -> FailedError:
    """Build the failure of a connection that broke after the request may have been sent."""
    hint = "add a <retry>, if the call is safe to repeat"
    return FailedError(Fault("unavailable", f"the connection broke ({how})", hint, unanswered=True))


def too_long(limit_bytes: int) -> FailedError:
    """Build the failure of a reply that exceeds the size limit."""
    message = f"the reply is over {limit_bytes >> 20} MiB"
    return failed("error", message, "lower maxRows, or answer with less")


def unanswered(error: FailedError) -> FailedError:
    """Mark a failure as one where the service may have applied the request."""
    return FailedError(replace(error.fault, unanswered=True), error.retry_after_s)


def applied(error: FailedError) -> FailedError:
    """Mark a failure as one where the service succeeded, but its reply cannot be used."""
    return FailedError(replace(error.fault, outcome="applied"))


def outcome_after(earlier: Outcome, fault: Fault) -> Outcome:
    """Return what is known of a request once one more attempt under its key has failed.

    A refusal is the service's answer to the key. An outage says nothing of earlier attempts, and
    an `error` may come from running into one that is still under way.
    """
    if "applied" in (earlier, fault.outcome):
        return "applied"
    if fault.unanswered or fault.outcome == "unknown":
        return "unknown"
    if fault.kind == "rejected":
        return ""
    return earlier
