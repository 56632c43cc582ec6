"""A tree of durable entries. A run's position is one: each turn, call and batch has a branch."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import reduce
from typing import Any, TypeVar

import msgspec

from headrace_engine.storage.journal import Journal, encode
from headrace_engine.storage.keys import PATH_SEPARATOR

T = TypeVar("T")


def _parsed(kind: Any, text: Any) -> Any:
    return text if kind is object else kind(text)


class StateTree:
    __slots__ = ("_journal", "children", "owner", "path", "values")

    def __init__(self, journal: Journal, owner: str, path: str = "") -> None:
        self._journal, self.owner, self.path = journal, owner, path
        self.values: dict[str, Any] = {}
        self.children: dict[str, StateTree] = {}

    @classmethod
    def load(
        cls, journal: Journal, owner: str, entries: Iterable[tuple[str, bytes]]
    ) -> "StateTree":
        root = cls(journal, owner)
        for path, value in entries:
            tree, key = root._locate(path)
            tree.values[key] = msgspec.Raw(value)
        return root

    def _locate(self, path: str) -> "tuple[StateTree, str]":
        *names, key = path.split(PATH_SEPARATOR)
        return reduce(StateTree.child, names, self), key

    def dump(self, wanted: Callable[[str, bool], bool]) -> dict[str, msgspec.Raw]:
        """By path. `wanted` is asked of each name, and whether it is the root's. No value may be bytes."""
        found = {
            self.path + key: msgspec.Raw(encode(value))
            for key, value in self.values.items()
            if wanted(key, not self.path)
        }
        for name, child in self.children.items():
            found |= child.dump(wanted) if wanted(name, not self.path) else {}
        return found

    def restore(self, dumped: Mapping[str, msgspec.Raw]) -> None:
        for path, value in dumped.items():
            tree, key = self._locate(path)
            tree.set(key, value)

    def get(self, key: str, kind: type[T]) -> T | None:
        value: Any = self.values.get(key)
        if type(value) is msgspec.Raw:
            stored = (
                bytes(value)
                if kind is bytes
                else msgspec.json.decode(value, type=kind, dec_hook=_parsed)
            )
            value = self.values[key] = stored
        return value  # type: ignore[no-any-return]

    def set(self, key: str, value: Any) -> None:
        """A value that is changed in place must be set again."""
        self._journal.put((self.owner, self.path + key), value, key not in self.values)
        self.values[key] = value

    def child(self, name: str) -> "StateTree":
        if (found := self.children.get(name)) is None:
            found = self.children[name] = StateTree(
                self._journal, self.owner, self.path + name + PATH_SEPARATOR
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

    def walk(self) -> "Iterator[StateTree]":
        yield self
        for child in self.children.values():
            yield from child.walk()


async def load_tree(journal: Journal, owner: str) -> StateTree:
    """Read all of an owner's entries from the store."""
    return StateTree.load(journal, owner, await journal.store.entries(owner))
