"""Lets a stage go on from state of format 1, whose keys are spelt as their values were.

That format had one key for "2026-03-01T08:00Z" and another for the same time from a CSV file. Such
a key cannot be rewritten, because more than the stage's own state depends on it: it has chosen the
key's partition, and it is part of the identities of rows that streams and sinks already hold.

So the state stays as it is. When a stage first opens it, each stored key that is not canonical
becomes the *alias* of its canonical text, and from then on every row with that value gets the alias
as its key. If a value was stored in several spellings, one is chosen, and `key_migration.py` moves
the state of the others to it.

A stored "1.10" may have been a decimal, which is 1.1 now, or text, which is not. It counts as text if
format 1 had a text field of the key's name.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import replace

from headrace_dscl.times import evident
from headrace_engine.rows import columns, jsonrows, key_parts, tables
from headrace_engine.rows.tables import Column, Table
from headrace_engine.stages import Batch, Fragment, State
from headrace_engine.storage.keys import Format1State, StateKey, StateTableName
from headrace_engine.streaming.keyed_state import KeyedState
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
_MAY_NOT_BE_CANONICAL = rf"[{evident.MARKS}A-F{{[]|\de[+-]?\d|\.\d*0(\x00|$)"
_MODELS_AT_ONCE = 256


class _Stored(NamedTuple):
    """A key as format 1 has stored it."""

    rank: tuple[int, int]
    """The number of its table and its address there. The greatest is preferred."""
    key: str


class _Alias(NamedTuple):
    """A stored key, and the rows that it may stand for."""

    stored: _Stored
    not_text: int
    """A bit for each part that must not be text: a stored "1.10" is 1.1, but never "1.1"."""


type Merits = Mapping[str, tuple[int, ...]]
"""By stored key. Of the spellings of one value, that with the greatest is chosen."""


class Survey(NamedTuple):
    """What a stage's state of format 1 has for keys that are not canonical."""

    candidates: dict[str, list[_Alias]]
    text_parts: int
    """A bit for each part of the key that format 1 has known as text."""

    @classmethod
    def of(cls, state: KeyedState, partitions: Sequence[State], inputs: Fragment) -> Survey | None:
        """Read all keys in a stage's partitions, or return None if that has been done before."""
        if state.get([StateKey.KEY_FORMAT]):
            return None
        used = [each for each in partitions if each.scan("", "\U0010ffff", 1)]
        text_parts = _text_parts(state, inputs) if used else 0
        return cls(_candidates(used, text_parts), text_parts)

    @property
    def rivals(self) -> list[set[str]]:
        """The stored keys of each value that has several."""
        spellings = ({each.stored.key for each in same} for same in self.candidates.values())
        return [keys for keys in spellings if len(keys) > 1]


class KeyAliases:
    """Gives the rows of a batch the keys under which their state was stored."""

    def __init__(self, table: StateTable, survey: Survey | None) -> None:
        self._table = table
        self._text_parts = survey.text_parts if survey else 0
        rivals = {key for keys in survey.rivals for key in keys} if survey else ()
        self.rivals = pa.array(rivals, pa.string())
        """The stored keys that may share their value with another. Only the first opening has any."""

    @classmethod
    def open(
        cls, state: KeyedState, survey: Survey | None, is_united: bool, merits: Merits
    ) -> KeyAliases | None:
        """Return a stage's aliases, or None if it needs none.

        `is_united` says that the state of all spellings will move to the one that is chosen.
        """
        table = StateTable(state, StateTableName.KEY_ALIASES)
        if survey:
            table.add(_as_rows(_choose_aliases(survey.candidates, is_united, merits)))
            state.put(StateKey.KEY_FORMAT, b"2")
        aliases = cls(table, survey)
        return None if table.is_empty and not len(aliases.rivals) else aliases

    def parts_of_stored(self, keys: Column) -> list[Column]:
        """Return values for the parts of stored keys. A numeral is a number unless it was text."""
        parts = zip(*map(columns.key_parts_in, keys.to_pylist()), strict=True)
        return [
            _as_values(pa.array(part, pa.string()), bool(self._text_parts >> index & 1))
            for index, part in enumerate(parts)
        ]

    def apply(self, batch: Batch) -> Batch:
        """Return the batch with the column `columns.KEY` in its inputs and in its side input's."""
        other = batch.other and self.apply(batch.other)
        inputs = batch.inputs
        if inputs.num_rows:
            parts = [inputs[name] for name in columns.key_names(inputs)]
            inputs = tables.with_column(inputs, columns.KEY, self.of(parts))
        return replace(batch, inputs=inputs, other=other)

    def of(self, parts: Sequence[Column]) -> Column:
        """Return the key of each row that has these key parts."""
        keys = columns.key_text(parts, len(parts[0]))
        spelt = columns.key_spelling(parts, len(parts[0]))
        return pc.coalesce(self._find(spelt, parts), self._find(keys, parts), keys)

    def _find(self, keys: Column, parts: Sequence[Column]) -> Column:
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


def _as_values(texts: Column, is_text: bool) -> Column:
    if is_text:
        return texts
    is_number = pc.match_substring_regex(texts, r"^-?(0|[1-9]\d*)\.\d+$")
    quoted = jsonrows.json_column(texts).cast(pa.string())
    return tables.as_json(columns.contiguous(pc.if_else(is_number, texts, quoted)))


def _text_parts(state: KeyedState, inputs: Fragment) -> int:
    """Return a bit for each part of the key that format 1 has known as text."""
    paths: list[str] = []
    while part := inputs.columns.get(f"k{len(paths)}"):
        paths.append(part.text.lower())
    known = state.get_shared(Format1State.TEXT_FIELDS, paths)
    return sum(1 << index for index, path in enumerate(paths) if path in known)


def _candidates(partitions: Sequence[State], text_parts: int) -> dict[str, list[_Alias]]:
    """Return the stored keys that may stand for each text, unless that is only the text itself."""
    candidates: dict[str, list[_Alias]] = {}
    for found in _stored_keys(partitions):
        for stored in _records(
            found, pc.match_substring_regex(found["key"], _MAY_NOT_BE_CANONICAL)
        ):
            for text, not_text in _canonical_texts(stored.key):
                # A cast may have made a decimal of the text. Such a row is found by its spelling.
                name = stored.key if not_text & text_parts else text
                candidates.setdefault(name, []).append(_Alias(stored, not_text))
    if not candidates:
        return {}

    for found in _stored_keys(partitions):
        is_canonical = pa.array(key in candidates for key in found["key"].to_pylist())
        for stored in _records(found, is_canonical):
            candidates[stored.key].append(_Alias(stored, 0))
    return candidates


def _choose_aliases(
    candidates: dict[str, list[_Alias]], is_united: bool, merits: Merits
) -> dict[str, _Alias]:
    """Return the alias for each text that needs one."""
    chosen = {}
    for text, rivals in candidates.items():
        # A spelling that text can have too keeps the text "1.5" with the number.
        for_all = [rival for rival in rivals if is_united and not rival.not_text]
        alias = max(
            for_all or rivals,
            key=lambda rival: (merits.get(rival.stored.key, ()), rival.stored.rank),
        )
        if alias.stored.key != text or alias.not_text:
            chosen[text] = alias
    return chosen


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
    """Yield all stored keys, some at a time, as `key`, `table` and `at`."""
    for state in partitions:
        for number, (name, column) in enumerate(_KEY_COLUMNS.items()):
            for rows in StateTable(state, name).by_shard():
                yield _found(rows[column], number, rows[AT])
        for keys in _model_keys(state):
            yield _found(pa.array(keys, pa.string()), 0, tables.repeat(0, len(keys)))


def _found(keys: Column, table: int, addresses: Column) -> Table:
    numbers = tables.repeat(table, len(keys))
    return pa.table({"key": keys.cast(pa.string()), "table": numbers, "at": addresses})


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
    for key, table, at in zip(*distinct.to_pydict().values(), strict=True):
        yield _Stored((table, at), key)


def _as_rows(aliases: dict[str, _Alias]) -> Table:
    names = pa.array(aliases, pa.string())
    rows = {
        AT: columns.hashes(names),
        NAME: names,
        "alias": pa.array((alias.stored.key for alias in aliases.values()), pa.string()),
        "not_text": pa.array((alias.not_text for alias in aliases.values()), pa.int64()),
    }
    return pa.table(rows)
