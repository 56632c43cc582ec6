"""Unites the states that format 1 has kept for several spellings of one alert's key.

New rows get one of those spellings as their key (`state_backend/key_aliases.py`). A state under any
other would never see a row again, so its alert would never resolve, or would fire for silence.
"""

from collections import defaultdict
from collections.abc import Iterator

import pyarrow as pa

from headrace_engine.rows import columns, key_parts, tables
from headrace_engine.rows.tables import Table
from headrace_engine.stages import State
from headrace_engine.storage.keys import StateKey
from headrace_engine.streaming.state_backend.state_table import AT, NAME, StateTable


def unite_conditions(state: State, states: StateTable) -> None:
    """Keep each key's oldest state. It takes the ids of all the key's alerts, joined by spaces."""
    for rivals in _rivals(state, states):
        rivals = rivals.sort_by("since")
        ids = " ".join(rivals["id"].drop_null().to_pylist()) or None
        states.delete(rivals)
        states.put(tables.with_column(rivals.slice(0, 1), "id", pa.array([ids], pa.string())))


def unite_absences(state: State, heard: StateTable, firing: StateTable) -> None:
    """Keep all of a key's firing alerts under one spelling. If it has none, keep its latest row."""
    for rivals in _rivals(state, heard, firing):
        heard.delete(rivals)
        firing.delete(rivals)
        fired = rivals.filter(rivals["id"].is_valid()) if "id" in rivals.column_names else None
        if fired:
            first = fired.take(tables.repeat(0, fired.num_rows))
            firing.add(first.select([AT, NAME]).append_column("id", fired["id"]))
        else:
            kept = [name for name in rivals.column_names if name != "id"]
            heard.put(rivals.select(kept).sort_by([("clock", "descending")]).slice(0, 1))


def _rivals(state: State, *stored: StateTable) -> Iterator[Table]:
    """Yield the rows of each key that is stored in several spellings."""
    if all(table.is_empty for table in stored) or state.get([StateKey.KEY_FORMAT]):
        return
    rows = tables.concat_unmarked(filter(None, (table.everything() for table in stored)))
    if not rows:
        return
    by_key: dict[tuple[str, ...], list[int]] = defaultdict(list)
    names = rows[NAME].to_pylist()
    for index, name in enumerate(names):
        by_key[tuple(map(key_parts.canonical_text, name.split(columns.SEPARATOR)))].append(index)
    for indices in by_key.values():
        if len({names[index] for index in indices}) > 1:
            yield rows.take(indices)
