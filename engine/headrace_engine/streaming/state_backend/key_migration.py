"""Unites the state that format 1 has stored for one key under several spellings.

`key_aliases.py` chooses the spelling that new rows get. The state of the other spellings must join
it, and may lie in other partitions. So every partition *releases* its rows of such keys. Each row
gets the key that a new row with its values would get, and that key's partition *adopts* it. All of
this commits with the stage's first batch.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Protocol, runtime_checkable

import pyarrow.compute as pc

from headrace_engine.rows import columns, tables
from headrace_engine.rows.tables import Column, Table
from headrace_engine.stages import Machine, State, StatefulStage
from headrace_engine.streaming.keyed_state import KeyedState
from headrace_engine.streaming.partitions import partitions_of
from headrace_engine.streaming.state_backend.key_aliases import KeyAliases, Merits, Survey
from headrace_engine.streaming.state_backend.key_merits import merits_of
from headrace_engine.streaming.transaction import BatchTransaction

FORMER_KEY = "former key"
"""The column of the key under which format 1 has stored a row."""

type Released = Mapping[str, Table | None]
"""Rows by the name of their state table. Each has its new key in the column `key`."""


class Rekey(Protocol):
    """Finds the new keys of stored rows."""

    def of(self, parts: Sequence[Column]) -> Column:
        """Return the key that a new row with these key parts gets."""

    def parts_of_stored(self, keys: Column) -> list[Column]:
        """Return key parts for rows that have been stored with nothing but their keys."""


class KeyMigration(Protocol):
    """Moves the state of one kind of stage to other keys."""

    def release(self, state: State, keys: Column, rekey: Rekey) -> Released:
        """Remove and return a partition's rows that are stored under these keys."""

    def adopt(self, state: State, rows: Released) -> None:
        """Store in a partition all released rows whose new keys are its own."""


@runtime_checkable
class _Migrating(Protocol):
    """A machine whose state can be united. Any other goes on from one spelling (`key_merits.py`)."""

    key_migration: KeyMigration


async def open_aliases(
    stage: StatefulStage,
    machine: Machine,
    state: KeyedState,
    partitions: Sequence[KeyedState],
    transaction: BatchTransaction,
) -> KeyAliases | None:
    """Return a stage's aliases, after uniting its state if that is of format 1."""
    migration = machine.key_migration if isinstance(machine, _Migrating) else None
    survey = await transaction.run_with_state(state, Survey.of, state, partitions, machine.inputs)
    merits: Merits = {}
    if survey and not migration and (rivals := survey.rivals):
        merits = await merits_of(rivals, stage, machine, partitions, transaction)
    aliases = await transaction.run_with_state(
        state, KeyAliases.open, state, survey, migration is not None, merits
    )
    if not (migration and aliases and len(aliases.rivals)):
        return aliases
    released = [
        await transaction.run_with_state(each, migration.release, each, aliases.rivals, aliases)
        for each in partitions
    ]
    shares = await transaction.context.run.engine.work(_shares, released, len(partitions))
    for number, rows in shares.items():
        partition = partitions[number]
        await transaction.run_with_state(partition, migration.adopt, partition, rows)
    return aliases


def _shares(released: list[Released], count: int) -> Mapping[int, Released]:
    """Divide the released rows among the partitions, by their new keys."""
    shares: dict[int, dict[str, Table]] = defaultdict(dict)
    for name in {name for each in released for name in each if each[name]}:
        rows = tables.concat_unmarked([rows for each in released if (rows := each.get(name))])
        numbers = partitions_of(columns.contiguous(rows["key"]), count)
        for number in pc.unique(numbers).to_pylist():
            shares[number][name] = rows.filter(pc.equal(numbers, number))
    return shares
