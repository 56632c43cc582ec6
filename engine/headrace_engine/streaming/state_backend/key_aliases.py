"""Lets a stage go on from state of format 1, whose keys are spelt as their values were.

That format had one key for "2026-03-01T08:00Z" and another for the same time from a CSV file. Such
a key cannot be rewritten, because more than the stage's own state depends on it: it has chosen the
key's partition, and it is part of the identities of rows that streams and sinks already hold.

So the state stays as it is. When a stage first opens it, each stored key that is not canonical
becomes the *alias* of its canonical text, and from then on every row with that value gets the alias
as its key. If a value was stored in several spellings, one is chosen. An alert keeps them all, each
for the rows that spell it so, as it could otherwise never resolve the others.
"""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import replace

from headrace_engine.rows import columns, key_parts, tables
from headrace_engine.rows.tables import Column, Table
from headrace_engine.stages import Batch, State
from headrace_engine.storage.keys import StateKey, StateTableName
from headrace_engine.streaming.state_backend.state_table import AT, NAME, StateTable

_KEY_COLUMNS = {
    StateTableName.ALERT_NEWEST_TIMES: NAME,
    StateTableName.ALERT_NEWEST_WINDOWS: NAME,
    StateTableName.ALERT_HEARD: NAME,
    StateTableName.ALERT_FIRING: NAME,
    StateTableName.ALERT_STATES: NAME,
    StateTableName.STARTED_KEYS: NAME,
    StateTableName.DEDUPE_KEYS: "key",
    StateTableName.JOIN_LEFT: "key",
    StateTableName.JOIN_RIGHT: "key",
    StateTableName.LOOKUP_ROWS: NAME,
    StateTableName.PREVIOUS_HISTORY: "key",
    StateTableName.PREVIOUS_LAST: NAME,
    StateTableName.WINDOW_PANES: "key",
    StateTableName.SESSION_CLOSED: "key",
    StateTableName.SESSION_OPEN: "key",
}
"""The column of each state table that has keys. A spelling in a later table is preferred."""
_ALERT_TABLES = StateTableName.ALERT_HEARD, StateTableName.ALERT_FIRING, StateTableName.ALERT_STATES
_MAY_NOT_BE_CANONICAL = r"[:TWA-F{[]|\de[+-]?\d|\.\d*0(\x00|$)"
_MODELS_AT_ONCE = 256


class _Stored(NamedTuple):
    """A key as format 1 has stored it."""

    rank: tuple[int, int]
    """The number of its table and its address there. The greatest is preferred."""
    key: str
    is_of_alert: bool


class _Alias(NamedTuple):
    """A stored key, and the rows that it may stand for."""

    stored: _Stored
    not_text: int
    """A bit for each part that must not be text: a stored "1.10" is 1.1, but never "1.1"."""


class KeyAliases:
    """Gives the rows of a batch the keys under which their state was stored."""

    def __init__(self, table: StateTable) -> None:
        self._table = table

    @classmethod
    def open(cls, state: State, partitions: Sequence[State]) -> KeyAliases | None:
        """Return a stage's aliases, or None if it needs none. `partitions` hold its keys."""
        table = StateTable(state, StateTableName.KEY_ALIASES)
        if not state.get([StateKey.KEY_FORMAT]):
            used = [each for each in partitions if each.scan("", "\U0010ffff", 1)]
            table.add(_as_rows(_choose_aliases(used)))
            state.put(StateKey.KEY_FORMAT, b"2")
        return None if table.is_empty else cls(table)

    def apply(self, batch: Batch) -> Batch:
        """Return the batch with the column `columns.KEY` in its inputs and in its side input's."""
        other = batch.other and self.apply(batch.other)
        inputs = batch.inputs
        if inputs.num_rows:
            parts = [inputs[name] for name in columns.key_names(inputs)]
            keys = columns.key_text(parts, inputs.num_rows)
            spelt = columns.key_spelling(parts, inputs.num_rows)
            keys = pc.coalesce(self._find(spelt, parts), self._find(keys, parts), keys)
            inputs = tables.with_column(inputs, columns.KEY, keys)
        return replace(batch, inputs=inputs, other=other)

    def _find(self, keys: Column, parts: list[Column]) -> Column:
        """Return the alias of each key, or NULL."""
        found = self._table.find(columns.hashes(keys))
        if not found:
            return pa.nulls(len(keys), pa.string())
        found = found.take(pc.index_in(keys, columns.contiguous(found[NAME])))
        aliases = found["alias"]
        for index, part in enumerate(parts):
            is_for_others = pc.not_equal(pc.bit_wise_and(found["not_text"], 1 << index), 0)
            aliases = pc.if_else(pc.and_(is_for_others, key_parts.is_text(part)), None, aliases)
        return columns.contiguous(aliases)


def _choose_aliases(partitions: Sequence[State]) -> dict[str, _Alias]:
    """Return the alias for each text that needs one."""
    candidates: dict[str, list[_Alias]] = {}
    for found in _stored_keys(partitions):
        for stored in _records(
            found, pc.match_substring_regex(found["key"], _MAY_NOT_BE_CANONICAL)
        ):
            for text, not_text in _canonical_texts(stored.key):
                candidates.setdefault(text, []).append(_Alias(stored, not_text))
    if not candidates:
        return {}

    for found in _stored_keys(partitions):
        is_canonical = pa.array(key in candidates for key in found["key"].to_pylist())
        for stored in _records(found, is_canonical):
            candidates[stored.key].append(_Alias(stored, 0))

    chosen = {}
    for text, rivals in candidates.items():
        chosen[text] = max(rivals, key=lambda alias: alias.stored.rank)
    for rivals in candidates.values():
        of_alerts = {alias.stored.key: alias.stored for alias in rivals if alias.stored.is_of_alert}
        if len(of_alerts) > 1:
            chosen |= {key: _Alias(stored, 0) for key, stored in of_alerts.items()}
    return {
        text: alias
        for text, alias in chosen.items()
        if alias.stored.key != text or alias.stored.is_of_alert
    }


def _canonical_texts(key: str) -> Iterator[tuple[str, int]]:
    """Yield each other text that a stored key may have now, with its `not_text`."""
    choices = []
    for index, part in enumerate(key.split(columns.SEPARATOR)):
        as_text, as_other = key_parts.meanings(part)
        choices.append(({as_other: 1 << index} | {as_text: 0}).items())
    for choice in product(*choices):
        text = columns.SEPARATOR.join(part for part, _ in choice)
        if text != key:
            yield text, sum(bit for _, bit in choice)


def _stored_keys(partitions: Sequence[State]) -> Iterator[Table]:
    """Yield all stored keys, some at a time, as `key`, `table`, `at` and `is_of_alert`."""
    for state in partitions:
        for number, (name, column) in enumerate(_KEY_COLUMNS.items()):
            for rows in StateTable(state, name).by_shard():
                yield _found(rows[column], number, rows[AT], name in _ALERT_TABLES)
        for keys in _model_keys(state):
            yield _found(pa.array(keys, pa.string()), 0, tables.repeat(0, len(keys)), False)


def _found(keys: Column, table: int, addresses: Column, is_of_alert: bool) -> Table:
    found = {
        "key": keys.cast(pa.string()),
        "table": tables.repeat(table, len(keys)),
        "at": addresses,
        "is_of_alert": tables.repeat(is_of_alert, len(keys)),
    }
    return pa.table(found)


def _model_keys(state: State) -> Iterator[list[str]]:
    """Yield the keys of `<mine>`, which has no state table."""
    start: str = StateKey.MODEL
    while entries := state.scan(start, StateKey.MODEL + "\U0010ffff", _MODELS_AT_ONCE):
        yield [name.removeprefix(StateKey.MODEL) for name, _ in entries]
        start = entries[-1][0] + "\0"


def _records(found: Table, wanted: Column) -> Iterator[_Stored]:
    """Yield each of the wanted keys once, with its greatest address."""
    found = found.filter(wanted).sort_by("at")
    distinct = found.filter(columns.is_last(found["key"]))
    for key, table, at, is_of_alert in zip(*distinct.to_pydict().values(), strict=True):
        yield _Stored((table, at), key, is_of_alert)


def _as_rows(aliases: dict[str, _Alias]) -> Table:
    names = pa.array(aliases, pa.string())
    rows = {
        AT: columns.hashes(names),
        NAME: names,
        "alias": pa.array((alias.stored.key for alias in aliases.values()), pa.string()),
        "not_text": pa.array((alias.not_text for alias in aliases.values()), pa.int64()),
    }
    return pa.table(rows)
