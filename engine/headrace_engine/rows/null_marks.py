"""The text of a *mark*, which tells the null fields of one event from its absent fields.

A mark lists the nulls that the event has, each as a kind, a path in JSON and a line break. Any other
null field or member of its row is padding. Marks are stored, so their text must never change.
"""

import math
from collections.abc import Iterable, Iterator
from enum import StrEnum
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec

type Path = tuple[str | int, ...]
"""The names of members and the indices of items that lead from an event to a value."""

WRITTEN_AS_NULL = (None, math.inf, -math.inf)


class Kind(StrEnum):
    """What is known of a null."""

    EXPLICIT = "="
    """The event came with it, or an expression gave it."""
    IMPLIED = "+"
    """The document names the field, which is therefore written even if the event has no such field."""
    IMPLIED_WITHIN = "*"
    """The same, and also for every null within the value."""


class Entry(NamedTuple):
    """One line of a mark."""

    kind: Kind
    path: Path

    @property
    def text(self) -> str:
        return self.kind + path_text(self.path)


def path_text(path: Path) -> str:
    """Return how an entry for a path ends. No entry for another path ends so."""
    return msgspec.json.encode(path).decode() + "\n"


def text_of(entries: Iterable[Entry]) -> str:
    return "".join(entry.text for entry in dict.fromkeys(entries))


@lru_cache(1024)
def entries_of(mark: str) -> frozenset[Entry]:
    lines = mark.split("\n")[:-1]
    return frozenset(Entry(Kind(line[0]), tuple(msgspec.json.decode(line[1:]))) for line in lines)


def explicit_nulls(value: Any, path: Path) -> Iterator[Entry]:
    """Yield an entry for each null member within a JSON value, which is at that path.

    Infinity counts, as it is written as null.
    """
    pending = [(path, value)]
    while pending:
        path, value = pending.pop()
        for step, inner in _steps(value):
            if inner in WRITTEN_AS_NULL and type(step) is str:
                yield Entry(Kind.EXPLICIT, (*path, step))
            elif type(inner) in (dict, list):
                pending.append(((*path, step), inner))


def remove_padding(record: dict[str, Any], mark: str) -> None:
    """Delete from a record the null members, at any depth, that its mark does not list."""
    entries = entries_of(mark)
    listed = {entry.path for entry in entries}
    pending: list[tuple[Path, Any]] = [((), record)]
    while pending:
        path, value = pending.pop()
        if (Kind.IMPLIED_WITHIN, path) in entries:
            continue
        for step, inner in list(_steps(value)):
            if inner is None and type(step) is str and (*path, step) not in listed:
                del value[step]
            elif type(inner) in (dict, list):
                pending.append(((*path, step), inner))


def _steps(value: Any) -> Iterable[tuple[str | int, Any]]:
    if type(value) is dict:
        return value.items()
    return enumerate(value) if type(value) is list else ()
