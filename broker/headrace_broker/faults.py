"""Why something failed."""

from typing import Any, Literal

from msgspec import Struct

from headrace_dscl.errors import InvalidError

Kind = Literal["unavailable", "timeout", "denied", "rejected", "error", "constraint", "external"]
MESSAGE_CHARS_MAX = 2000


class Fault(Struct, frozen=True, omit_defaults=True):
    kind: Kind
    message: str
    hint: str = ""
    status: int | None = None
    service: str | None = None
    endpoint: str | None = None
    unanswered: bool = False
    """A live endpoint took the call and gave no answer: it timed out, or the connection broke."""
    activity: str | None = None
    turn: tuple[int, ...] = ()
    attempt: int = 1
    later: "Fault | None" = None
    """How the last attempt that a handler made after this one failed."""
    also: "tuple[Fault, ...]" = ()
    """Those of other branches, whose calls were under way."""
    name: str | None = None
    """Of an outside exception; or the constraint."""
    value: Any = None
    """What came with an outside exception; or the risks."""
    waiver: str = ""
    """For a constraint: what `proceed` grants."""
    above: str = ""
    """The activity whose constraint has been broken from inside. Handlers below that do not see it."""

    def __str__(self) -> str:
        return f"{self.kind}: {self.message}"


class FailedError(Exception):
    """An exception of the language: handlers see it."""

    def __init__(self, fault: Fault, retry_after_s: float = 0.0) -> None:
        super().__init__(str(fault))
        self.fault, self.retry_after_s = fault, retry_after_s


class NeverSentError(Exception):
    """The call provably did not reach the service, so making it elsewhere is no repeat."""


def failed(
    kind: Kind, message: str, hint: str = "", status: int | None = None, retry_after_s: float = 0.0
) -> FailedError:
    # A message is stored as UTF-8, which a lone surrogate from a Python service cannot be.
    text = message[:MESSAGE_CHARS_MAX].encode(errors="replace").decode()
    return FailedError(Fault(kind, text, hint, status), retry_after_s)


def rejected(error: InvalidError) -> FailedError:
    return failed("rejected", error.message, error.hint)


def broken(how: str) -> FailedError:
    hint = "add a <retry>, if the call is safe to repeat"
    return FailedError(Fault("unavailable", f"the connection broke ({how})", hint, unanswered=True))


def too_long(limit_bytes: int) -> FailedError:
    message = f"the reply is over {limit_bytes >> 20} MiB"
    return failed("error", message, "lower maxRows, or answer with less")
