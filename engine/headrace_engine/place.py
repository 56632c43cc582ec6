"""A tree of durable entries. A run's position is one: each turn, call and batch has a branch."""

from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import msgspec

from headrace_engine.journal import Journal

T = TypeVar("T")
_SEPARATOR = "\x1f"
"""Names in documents are printable, so none holds this."""


class Place:
    __slots__ = ("_journal", "children", "owner", "path", "values")

    def __init__(self, journal: Journal, owner: str, path: str = "") -> None:
        self._journal, self.owner, self.path = journal, owner, path
        self.values: dict[str, Any] = {}
        self.children: dict[str, Place] = {}

    @classmethod
    def load(cls, journal: Journal, owner: str, entries: Iterable[tuple[str, bytes]]) -> "Place":
        root = cls(journal, owner)
        for path, value in entries:
            *names, key = path.split(_SEPARATOR)
            place = root
            for name in names:
                place = place.child(name)
            place.values[key] = msgspec.Raw(value)
        return root

    def get(self, key: str, kind: type[T]) -> T | None:
        value: Any = self.values.get(key)
        if type(value) is msgspec.Raw:
            stored = bytes(value) if kind is bytes else msgspec.json.decode(value, type=kind)
            value = self.values[key] = stored
        return value  # type: ignore[no-any-return]

    def set(self, key: str, value: Any) -> None:
        """A value that is changed in place must be set again."""
        self._journal.put((self.owner, self.path + key), value, key not in self.values)
        self.values[key] = value

    def child(self, name: str) -> "Place":
        if (found := self.children.get(name)) is None:
            found = self.children[name] = Place(
                self._journal, self.owner, self.path + name + _SEPARATOR
            )
        return found

    def drop(self, key: str) -> None:
        """Delete the value and the branch of that name, if any."""
        if key in self.values:
            del self.values[key]
            self._journal.delete((self.owner, self.path + key))
        if branch := self.children.pop(key, None):
            for inner in [*branch.values, *branch.children]:
                branch.drop(inner)

    def walk(self) -> "Iterator[Place]":
        yield self
        for child in self.children.values():
            yield from child.walk()
