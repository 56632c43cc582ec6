"""Services written in Python."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple


class Rejected(Exception):
    """Raise this when the input is at fault, so that trying again is of no use."""


class Unavailable(Exception):
    """Raise this when the service cannot work just now, and the input is not at fault."""


class Call(NamedTuple):
    """What `current_call` tells a function about the request that it is answering."""

    idempotency_key: str
    """Every repeat of this request has the same key."""
    attempt: int
    """1, and higher for each attempt that the activity's own handler makes."""
    trace: str


CURRENT: ContextVar[tuple[str, int, str]] = ContextVar("call")


def current_call() -> Call:
    """Return the call that the current function is answering."""
    try:
        return Call(*CURRENT.get())
    except LookupError:
        raise LookupError("current_call() works only inside a call from Headrace") from None


class Service:
    """A set of operations, and at most one kind of instance."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.operations: dict[str, Callable[..., Any]] = {}
        self.make_instance: Callable[..., Any] | None = None

    def operation[F: Callable[..., Any]](self, function: F) -> F:
        """Offer a function under its own name. A plain `def` runs off the event loop."""
        self.operations[function.__name__] = function
        return function

    def factory[F: Callable[..., Any]](self, cls: F) -> F:
        """Offer instances of a class: public methods are operations, attributes are data elements."""
        if self.make_instance:
            raise ValueError(f"the service {self.name!r} has a factory already")
        self.make_instance = cls
        return cls
