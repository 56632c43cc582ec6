"""Which stored state each binding goes on from.

A binding is identified by its stream, its direction, its connector's name and its target. A new binding
takes over the state of an ended one that differs only in the connector's name, where the two
connectors have the same address.
"""

import os
from collections.abc import Collection, Mapping
from typing import NamedTuple

from msgspec import Struct, field
from msgspec.structs import replace

from headrace_engine.engine import Engine
from headrace_engine.runtime.declarations import ConnectorBinding
from headrace_engine.storage.keys import ConnectorKey, SinkKey
from headrace_engine.storage.state_tree import StateTree
from headrace_services.connectors.kinds import FILES, Connector

STARTED_AFRESH = "headrace.started-afresh"
"""The incident of a new binding that may repeat what another binding of its stream has done."""


class Holder(Struct, frozen=True):
    """The binding that last used a branch of state."""

    binding: ConnectorBinding = field(name="tie")
    address: str | None
    """The connector's address. It is None if a store of format 1 was opened without that connector."""
    shared: str
    """The name under `ConnectorKey.SHARED`, which stays when the connector is renamed."""


class Start(NamedTuple):
    """The branch of state from which a binding would start."""

    branch: str
    holder: Holder
    note: str | None = None
    """For the operator, if the binding takes the place of another or starts beside it."""
    may_repeat: bool = False


def note_restore(engine: Engine, tree: StateTree) -> None:
    """Record that the store was restored from a backup, so external systems may be ahead of it."""
    now = engine.now()
    tree.set(ConnectorKey.RESTORED, now)
    for branch in tree.children.values():
        if ConnectorKey.NAME in branch.values:
            branch.set(ConnectorKey.RESTORED, now)
    if ConnectorKey.RESTORED_SIZES not in tree.values:
        sizes = {name: engine.log[name].head.end_offset for name in list(engine.heads.values)}
        tree.set(ConnectorKey.RESTORED_SIZES, sizes)


class BindingStates:
    """The branches of state of all bindings, those that have ended included."""

    def __init__(
        self, engine: Engine, tree: StateTree, connectors: Mapping[str, Connector]
    ) -> None:
        self._engine = engine
        self._tree = tree
        self._connectors = connectors
        self._holders = tree.child(ConnectorKey.HOLDERS)

    def holder(self, branch: str) -> Holder | None:
        return self._holders.get(branch, Holder)

    def claim(self, binding: ConnectorBinding, wanted: Collection[ConnectorBinding]) -> str:
        """Assign a branch to a binding, and return its name. `wanted` are all that are to run."""
        start = self.plan(binding, wanted)
        if start.holder != self.holder(start.branch):
            self._holders.set(start.branch, start.holder)
        if start.note and start.may_repeat:
            key = {
                "stream": binding.stream,
                "way": binding.direction,
                "connector": binding.connector,
            }
            message = start.note[0].upper() + start.note[1:]
            self._engine.incidents.report(STARTED_AFRESH, key, message, {"target": binding.target})
        return start.branch

    def plan(self, binding: ConnectorBinding, wanted: Collection[ConnectorBinding]) -> Start:
        """Return what `claim` would do, without storing anything."""
        address = self._address(binding)
        others = self._of_stream(binding)
        for branch, holder in others.items():
            if holder.binding == binding:
                return Start(branch, replace(holder, address=address or holder.address))
        subject = f"the {binding.direction} {binding.connector!r} of {binding.stream!r}"
        for branch, holder in others.items():
            if holder.binding not in wanted and self._has_same_address(binding, holder):
                note = f"{subject} goes on from where {holder.binding.connector!r} was"
                return Start(branch, replace(holder, binding=binding), note)
        namesakes = (one for one in others.values() if one.binding.connector == binding.connector)
        holder = Holder(
            binding, address, next((one.shared for one in namesakes), binding.connector)
        )
        # A binding that has taken over this one's state keeps the branch that is named after this one.
        branch = os.urandom(8).hex() if binding.key in self._holders.values else binding.key
        repeated = [
            other.binding.connector
            for name, other in others.items()
            if self._may_repeat(binding, other, self._tree.child(name))
        ]
        if not repeated:
            return Start(branch, holder)
        if binding.direction == "source":
            effect = f"may store again events that came from {repeated[-1]!r}"
        else:
            effect = f"sends again the events that went to {repeated[-1]!r}"
        return Start(branch, holder, f"{subject} has no stored offset, and {effect}", True)

    def _address(self, binding: ConnectorBinding) -> str | None:
        connector = self._connectors.get(binding.connector)
        return connector.address if connector else None

    def _of_stream(self, binding: ConnectorBinding) -> dict[str, Holder]:
        """Return, by branch, the holders that have this binding's stream and direction."""
        found = {}
        for branch in self._holders.values:
            holder = self.holder(branch)
            if holder and (holder.binding.stream, holder.binding.direction) == (
                binding.stream,
                binding.direction,
            ):
                found[branch] = holder
        # Format 1 has no holders, so its branches are found by their keys.
        for name in dict.fromkeys([binding.connector, *self._connectors]):
            earlier = replace(binding, connector=name)
            state = self._tree.children.get(earlier.key)
            if state and state.values and earlier.key not in self._holders.values:
                found[earlier.key] = Holder(earlier, self._address(earlier), name)
        return found

    def _has_same_address(self, binding: ConnectorBinding, other: Holder) -> bool:
        connector = self._connectors.get(binding.connector)
        if connector is None or connector.address != other.address:
            return False
        return connector.kind is FILES or binding.target == other.binding.target

    def _may_repeat(self, binding: ConnectorBinding, other: Holder, state: StateTree) -> bool:
        """Whether a binding that starts afresh may double what another has done."""
        connector = self._connectors.get(binding.connector)
        if connector is None or binding.stream not in self._engine.heads.values:
            return False
        head = self._engine.log[binding.stream].head
        if binding.direction == "source":
            return head.end_offset > 0
        if connector.kind is FILES:
            return False  # It refuses a path that holds data.
        kind = connector.kind.stored_name
        is_same_kind = other.address is None or other.address.startswith(f"{kind} ")
        return is_same_kind and (state.get(SinkKey.DELIVERED, int) or 0) > head.start_offset
