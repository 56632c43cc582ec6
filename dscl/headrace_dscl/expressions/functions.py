"""The functions that an expression may call, and what their arguments must be."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from headrace_dscl.errors import InvalidError, suggest

_IMPURE = {"now", "random", "today", "uuid", "gen_random_uuid", "uuidv4", "uuidv7", "current_date"}


class Signature(NamedTuple):
    """One overload of a function. Each kind is a `Shape.kind`, or `any`."""

    takes: tuple[str, ...]
    """The kinds of the fixed arguments."""
    more: str | None
    """The kind of any further arguments, or None if it takes no more."""
    gives: str
    """The kind of the result."""

    def taking(self, arity: int) -> tuple[str, ...] | None:
        """Return the kinds of `arity` arguments, or None if this overload cannot take that many."""
        if arity == len(self.takes) or (self.more and arity > len(self.takes)):
            return self.takes + (self.more or "any",) * (arity - len(self.takes))
        return None


class _Tables(NamedTuple):
    """The catalogue's unparsed signatures, by function name."""

    scalars: dict[str, str]
    aggregates: dict[str, str]


@cache
def _tables() -> _Tables:
    from headrace_dscl.expressions import catalogue

    def table(text: str) -> dict[str, str]:
        return dict(line.split(" ", 1) for line in text.strip().splitlines())

    return _Tables(table(catalogue.SCALARS), table(catalogue.AGGREGATES))


def is_aggregate(name: str) -> bool:
    return name in _tables().aggregates


@cache
def signatures(name: str) -> Sequence[Signature]:
    """Return the overloads of a function that is in the catalogue."""
    from headrace_dscl.expressions.catalogue import LETTERS

    scalars, aggregates = _tables()
    found = []
    for written in (scalars.get(name) or aggregates[name]).split():
        arguments, gives = written.split(">")
        takes, _, more = arguments.partition("+")
        found.append(Signature(tuple(LETTERS[k] for k in takes), LETTERS.get(more), LETTERS[gives]))
    return found


def check_call(name: str, arity: int) -> None:
    """Raise `InvalidError` unless the function is allowed and can take `arity` arguments."""
    scalars, aggregates = _tables()
    if name in _IMPURE:
        raise not_repeatable(name)
    if name not in scalars and name not in aggregates:
        hint = suggest(name, [*scalars, *aggregates], "use DuckDB's exact, deterministic functions")
        raise InvalidError(f"no function is named {name!r}", hint)
    if all(signature.taking(arity) is None for signature in signatures(name)):
        counts = {f"{len(s.takes)}{' or more' if s.more else ''}" for s in signatures(name)}
        hint = f"it takes {' or '.join(sorted(counts))}"
        noun = "argument" if arity == 1 else "arguments"
        raise InvalidError(f"{name}() cannot take {arity} {noun}", hint)


def not_repeatable(name: str) -> InvalidError:
    """Return the error for a function, such as `now`, that is not deterministic."""
    return InvalidError(
        f"{name} would give another value after a restart",
        "use $run.started or $run.id, or get the value from a service",
    )
