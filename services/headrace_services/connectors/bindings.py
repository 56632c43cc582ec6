"""Which stored state each tie goes on from.

A tie is identified by its stream, its direction, its connector's name and its target. A new tie
takes over the state of an ended one that differs only in the connector's name, where the two
connectors have the same address.
"""

import os
from collections.abc import Collection, Mapping
from typing import Literal, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from headrace_engine.engine import Engine
from headrace_engine.storage.keys import ConnectorKey, SinkKey, binding_key
from headrace_engine.storage.state_tree import StateTree
from headrace_services.connectors.kinds import FILES, Connector

STARTED_AFRESH = "headrace.started-afresh"
"""The incident of a new tie that may repeat what another tie of its stream has done."""


class ConnectorBinding(Struct, frozen=True):
    """A stream's binding to a connector, as its source or its sink."""

    stream: str
    way: Literal["source", "sink"]
    connector: str
    target: str

    @property
    def key(self) -> str:
        return binding_key(self.stream, self.way, self.connector, self.target)


class Holder(Struct, frozen=True):
    """The tie that last used a branch of state."""

    tie: ConnectorBinding
    address: str | None
    """Its connector's. None if a store of format 1 was opened without that connector."""
    shared: str
    """The name under `ConnectorKey.SHARED`, which stays when the connector is renamed."""


class Start(NamedTuple):
    """Where a tie would start."""

    branch: str
    holder: Holder
    note: str | None = None
    """For the operator, if the tie takes the place of another or starts beside it."""
    may_repeat: bool = False


def note_restore(engine: Engine, tree: StateTree) -> None:
    """Tell the ties with that state that the other sides may be ahead of the store."""
    now = engine.now()
    tree.set(ConnectorKey.RESTORED, now)
    for name, branch in tree.children.items():
        # A document may be called "name".
        if name != ConnectorKey.DOCUMENTS and ConnectorKey.NAME in branch.values:
            branch.set(ConnectorKey.RESTORED, now)
    if ConnectorKey.RESTORED_SIZES not in tree.values:
        sizes = {name: engine.log[name].head.size for name in list(engine.heads.values)}
        tree.set(ConnectorKey.RESTORED_SIZES, sizes)


class BindingStates:
    """The branches of state of all ties, those that have ended included."""

    def __init__(
        self, engine: Engine, tree: StateTree, connectors: Mapping[str, Connector]
    ) -> None:
        self._engine = engine
        self._tree = tree
        self._connectors = connectors
        self._holders = tree.child(ConnectorKey.HOLDERS)

    def holder(self, branch: str) -> Holder | None:
        return self._holders.get(branch, Holder)

    def claim(self, tie: ConnectorBinding, wanted: Collection[ConnectorBinding]) -> str:
        """Give the name of a tie's branch. `wanted` are the ties that are to run."""
        start = self.plan(tie, wanted)
        if start.holder != self.holder(start.branch):
            self._holders.set(start.branch, start.holder)
        if start.note and start.may_repeat:
            key = {"stream": tie.stream, "way": tie.way, "connector": tie.connector}
            message = start.note[0].upper() + start.note[1:]
            self._engine.incidents.report(STARTED_AFRESH, key, message, {"target": tie.target})
        return start.branch

    def plan(self, tie: ConnectorBinding, wanted: Collection[ConnectorBinding]) -> Start:
        """What `claim` would do. This stores nothing."""
        address = self._address(tie)
        others = self._of_stream(tie)
        for branch, holder in others.items():
            if holder.tie == tie:
                return Start(branch, replace(holder, address=address or holder.address))
        subject = f"the {tie.way} {tie.connector!r} of {tie.stream!r}"
        for branch, holder in others.items():
            if holder.tie not in wanted and self._is_same_place(tie, holder):
                note = f"{subject} goes on from where {holder.tie.connector!r} was"
                return Start(branch, replace(holder, tie=tie), note)
        namesakes = (one for one in others.values() if one.tie.connector == tie.connector)
        holder = Holder(tie, address, next((one.shared for one in namesakes), tie.connector))
        # A tie that has taken over this one's state keeps the branch that is named after this one.
        branch = os.urandom(8).hex() if tie.key in self._holders.values else tie.key
        repeated = [
            other.tie.connector
            for name, other in others.items()
            if self._may_repeat(tie, other, self._tree.child(name))
        ]
        if not repeated:
            return Start(branch, holder)
        if tie.way == "source":
            effect = f"may store again events that came from {repeated[-1]!r}"
        else:
            effect = f"sends again the events that went to {repeated[-1]!r}"
        return Start(branch, holder, f"{subject} has no stored offset, and {effect}", True)

    def _address(self, tie: ConnectorBinding) -> str | None:
        connector = self._connectors.get(tie.connector)
        return connector.address if connector else None

    def _of_stream(self, tie: ConnectorBinding) -> dict[str, Holder]:
        """By branch: the holders that have a tie's stream and direction."""
        found = {}
        for branch in self._holders.values:
            holder = self.holder(branch)
            if holder and (holder.tie.stream, holder.tie.way) == (tie.stream, tie.way):
                found[branch] = holder
        # Format 1 has no holders, so its branches are found by their keys.
        for name in dict.fromkeys([tie.connector, *self._connectors]):
            earlier = replace(tie, connector=name)
            state = self._tree.children.get(earlier.key)
            if state and state.values and earlier.key not in self._holders.values:
                found[earlier.key] = Holder(earlier, self._address(earlier), name)
        return found

    def _is_same_place(self, tie: ConnectorBinding, other: Holder) -> bool:
        connector = self._connectors.get(tie.connector)
        if connector is None or connector.address != other.address:
            return False
        return connector.kind is FILES or tie.target == other.tie.target

    def _may_repeat(self, tie: ConnectorBinding, other: Holder, state: StateTree) -> bool:
        """Whether a tie that starts afresh may double what another has done."""
        head = (
            self._engine.log[tie.stream].head if tie.stream in self._engine.heads.values else None
        )
        connector = self._connectors.get(tie.connector)
        if head is None or connector is None:
            return False
        if tie.way == "source":
            return head.size > 0
        if connector.kind is FILES:
            return False  # It refuses a path that holds data.
        is_same_kind = other.address is None or other.address.startswith(f"{connector.kind.sink} ")
        return is_same_kind and (state.get(SinkKey.DELIVERED, int) or 0) > head.first
