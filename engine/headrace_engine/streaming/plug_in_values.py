"""Keeps the tags of decimals (see `rows/json_decimals.py`) from a stage that a package has added.

As with a service, a number that comes back in the column in which it was a decimal is one again.
"""

from msgspec.structs import replace

from headrace_broker.kit.decimal_tags import has_tags, untagged_table
from headrace_engine.rows import tables
from headrace_engine.rows.tables import Table
from headrace_engine.stages import Batch, Outcome
from headrace_engine.streaming import reply_types


def untagged(batch: Batch) -> Batch:
    """Return a batch without tags in any of its tables."""
    return replace(
        batch,
        rows=untagged_table(batch.rows),
        inputs=untagged_table(batch.inputs),
        gone=batch.gone and untagged_table(batch.gone),
        other=batch.other and untagged(batch.other),
    )


def restored(outcome: Outcome, given: Table) -> Outcome:
    """Return an outcome with the decimals of the rows that its step was given."""
    tagged = {name for name in tables.visible(given) if has_tags(given[name])}

    def with_decimals(rows: Table) -> Table:
        for name in tagged.intersection(rows.column_names):
            rows = tables.with_column(rows, name, reply_types.from_frame(rows[name], given[name]))
        return rows

    return replace(
        outcome,
        rows=outcome.rows and with_decimals(outcome.rows),
        emitted={stream: with_decimals(events) for stream, events in outcome.emitted.items()},
    )
