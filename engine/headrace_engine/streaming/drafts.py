"""Events that stages have decided on, and that are built later, those of many stages at once.

Building a table takes dozens of calls into Arrow, however few its rows. A hundred alert rules that
each emit a few events would pay that a hundred times, and append a hundred batches to the log.
"""

from collections.abc import Hashable, Sequence
from itertools import groupby
from typing import Self

from headrace_engine.rows.tables import Table


class Draft:
    """Stands for a table of events in `Outcome.emitted`."""

    num_rows: int
    kind: Hashable
    """Drafts of one class and kind can be built as one table."""

    @classmethod
    def build(cls, drafts: Sequence[Self]) -> Table:
        """Return the events of these drafts, in order."""
        raise NotImplementedError


def built(events: Sequence[tuple[str, Table]]) -> list[tuple[str, Table]]:
    """Replace the drafts among a batch's events with tables. Each table comes after its stream."""
    found: list[tuple[str, Table]] = []
    for (stream, draft_class, _), group in groupby(events, key=_group_of):
        if issubclass(draft_class, Draft):
            found.append((stream, draft_class.build([draft for _, draft in group])))
        else:
            found += group
    return found


def _group_of(entry: tuple[str, Table]) -> tuple[str, type, Hashable]:
    stream, events = entry
    return stream, type(events), events.kind if isinstance(events, Draft) else None
