"""The state tree: a tree of small durable values, which is held whole in memory.

A tree has one *owner*, such as a run or the catalog. Each value in it is one entry in the store,
whose key is the value's path from the root. Reading a value touches only memory. Setting a value
changes memory at once and records the entry in the journal, which commits it later. So a change
writes only the values that were set, however large the tree is.

A run's position is such a tree. Each loop iteration, called workflow and batch has a branch, and
dropping the branch deletes all of its state. A branch is not stored itself, so one that has no values
is gone after a restart.

A loaded value stays undecoded until its first `get`, because only the reader knows its type. State
that may be too large for memory belongs in keyed state instead.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import cache
from typing import Any

import msgspec

from headrace_broker.pacing import Steps, in_slices, pacer
from headrace_dscl import decimals
from headrace_engine.storage.journal import Journal, encode
from headrace_engine.storage.keys import PATH_SEPARATOR

LARGE_BRANCH_ITEMS = 1024
"""A branch with more values and branches is deleted by its prefix, and freed at the pacer's pace."""
_FREED_PER_STEP = 64


def _decode(stored: msgspec.Raw, kind: Any) -> Any:
    if kind is bytes:
        return bytes(stored)
    return _decoder(kind).decode(stored)


@cache
def _decoder(kind: Any) -> msgspec.json.Decoder[Any]:
    return msgspec.json.Decoder(kind, dec_hook=_decode_custom, float_hook=decimals.from_stored)


def _decode_custom(kind: Any, value: Any) -> Any:
    """Decode a type that msgspec does not know, such as an expression from its source text."""
    return value if kind is object else kind(value)


class StateTree:
    """One node of a state tree: its values and its child branches, each by name."""

    __slots__ = ("_journal", "children", "owner", "path", "values")

    def __init__(self, journal: Journal, owner: str, path: str = "") -> None:
        self._journal = journal
        self.owner = owner
        self.path = path
        """The prefix of the keys of this node's entries. It is empty for the root."""
        self.values: dict[str, Any] = {}
        """Read a value with `get`: here it may still be an undecoded `msgspec.Raw`."""
        self.children: dict[str, StateTree] = {}

    def _locate(self, path: str) -> tuple[StateTree, str]:
        """Return the node that holds the value at a path, and the value's key in that node."""
        *names, key = path.split(PATH_SEPARATOR)
        node = self
        for name in names:
            node = node.child(name)
        return node, key

    def dump(self, wanted: Callable[[str, bool], bool]) -> dict[str, msgspec.Raw]:
        """Return a snapshot of the values as JSON, by path. No value may be bytes.

        A value or a branch is included if `wanted(name, is_in_root)` is true.
        """
        is_root = not self.path
        snapshot = {
            self.path + key: msgspec.Raw(encode(value))
            for key, value in self.values.items()
            if wanted(key, is_root)
        }
        for name, child in self.children.items():
            if wanted(name, is_root):
                snapshot |= child.dump(wanted)
        return snapshot

    def restore(self, dumped: Mapping[str, msgspec.Raw]) -> None:
        """Set every value of a snapshot from `dump`. Other values stay. Call this on the root."""
        for path, value in dumped.items():
            tree, key = self._locate(path)
            tree.set(key, value)

    def get[T](self, key: str, kind: type[T]) -> T | None:
        """Return a value, or None if there is none. A stored value is decoded as `kind` once."""
        value: Any = self.values.get(key)
        if type(value) is msgspec.Raw:
            value = self.values[key] = _decode(value, kind)
        return value  # type: ignore[no-any-return]

    def set(self, key: str, value: Any) -> None:
        """Set a value, to commit with the next transaction. Set it again after changing it in place."""
        self._journal.put((self.owner, self.path + key), value, key not in self.values)
        self.values[key] = value

    def child(self, name: str) -> StateTree:
        """Return the branch of this name, and create it in memory if there is none."""
        branch = self.children.get(name)
        if branch is None:
            branch = StateTree(self._journal, self.owner, self.path + name + PATH_SEPARATOR)
            self.children[name] = branch
        return branch

    def drop(self, key: str) -> None:
        """Delete the value and the whole branch of this name, where they exist."""
        if key in self.values:
            del self.values[key]
            self._journal.delete((self.owner, self.path + key))
        branch = self.children.pop(key, None)
        if branch is not None and branch._clear(LARGE_BRANCH_ITEMS) < 0:
            self._journal.delete_prefix(self.owner, branch.path)
            pacer().defer(self.owner, _let_go(branch._items()))
            branch.values.clear()
            branch.children.clear()

    def _items(self) -> list[Any]:
        return [*self.values.values(), *self.children.values()]

    def free_in_steps(self) -> None:
        """Keep a large tree from being freed all at once, when its last user lets go of it soon."""
        item_count = 0
        for node in self.walk():
            item_count += len(node.values) + len(node.children)
            if item_count > LARGE_BRANCH_ITEMS:
                pacer().defer(self.owner, _let_go([self]))
                return

    def _clear(self, items_left: int) -> int:
        """Delete values and branches one by one, and return how many more may be deleted so.

        A negative result says that there are too many, and that some are left.
        """
        items_left -= len(self.values) + len(self.children)
        if items_left < 0:
            return items_left
        delete = self._journal.delete
        for key in self.values:
            delete((self.owner, self.path + key))
        self.values.clear()
        for branch in self.children.values():
            items_left = branch._clear(items_left)
            if items_left < 0:
                return items_left
        self.children.clear()
        return items_left

    def walk(self) -> Iterator[StateTree]:
        """Yield this node and every node below it, parents first."""
        yield self
        for child in self.children.values():
            yield from child.walk()


def _let_go(held: list[Any]) -> Steps:
    """Give up the references to some objects, a few in each step. A node hands on those that it has."""
    while held:
        for _ in range(min(len(held), _FREED_PER_STEP)):
            item = held.pop()
            if type(item) is StateTree:
                held += item._items()
        yield None


async def load_tree(journal: Journal, owner: str) -> StateTree:
    """Read all of an owner's entries from the store, and return them as a tree."""
    root = StateTree(journal, owner)
    async for path, value in in_slices(await journal.store.entries(owner)):
        tree, key = root._locate(path)
        tree.values[key] = msgspec.Raw(value)
    return root
