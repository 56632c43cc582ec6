"""The small, always loaded part of the log's state. It imports no Arrow."""

from msgspec import Struct

from headrace_engine.storage.journal import Journal
from headrace_engine.storage.keys import Owner
from headrace_engine.storage.state_tree import StateTree, load_tree


class LogMetadata(Struct, frozen=True):
    """The state trees that say which events each stream has, and where they are."""

    heads: StateTree
    """By stream: its log start offset and end offset, and whether it has ended."""
    manifest: StateTree
    """By stream: the segment files that hold its older events."""
    garbage: StateTree
    """The segment files that may be deleted."""
    lost_events: StateTree
    """By stream: the ranges of offsets that were damaged and have been set aside."""

    @classmethod
    async def load(cls, journal: Journal) -> LogMetadata:
        return cls(
            heads=await load_tree(journal, Owner.STREAM_HEADS),
            manifest=await load_tree(journal, Owner.SEGMENTS),
            garbage=await load_tree(journal, Owner.SEGMENT_GARBAGE),
            lost_events=await load_tree(journal, Owner.LOST_EVENTS),
        )
