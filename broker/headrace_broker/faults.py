"""Why something failed."""

from typing import Literal

from msgspec import Struct

Kind = Literal["unavailable", "timeout", "denied", "rejected", "error"]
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

    def __str__(self) -> str:
        return f"{self.kind}: {self.message}"


class FailedError(Exception):
    """An exception of the language: handlers see it."""

    def __init__(self, fault: Fault) -> None:
        super().__init__(str(fault))
        self.fault = fault


class NeverSentError(Exception):
    """The call provably did not reach the service, so making it elsewhere is no repeat."""


def failed(kind: Kind, message: str, hint: str = "") -> FailedError:
    # A message is stored as UTF-8, which a lone surrogate from a Python service cannot be.
    text = message[:MESSAGE_CHARS_MAX].encode(errors="replace").decode()
    return FailedError(Fault(kind, text, hint))
