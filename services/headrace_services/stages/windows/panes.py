"""The steps of tumbling and sliding windows that need no state: making panes, and merging them.

They are pure functions, so windows on one stream share their results (`rows/sharing.py`). Windows
with the same grid assign rows to panes once. Those that also have the same keys and aggregates
compute the panes once, and their values too while their states agree.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from headrace_engine.rows import columns, key_parts, tables
from headrace_engine.rows.columns import KEY
from headrace_engine.rows.sharing import ByValue, shared
from headrace_engine.rows.tables import Column, Table
from headrace_engine.streaming.state_backend.state_table import AT, UNTIL
from headrace_services.stages.keys import encoded
from headrace_services.stages.windows.aggregator import Aggregator
from headrace_services.stages.windows.grid import Grid
from headrace_services.stages.windows.spec import WindowSpec

_CODED_FROM_ROWS = 4096
_PANE = ("first", "last", "shut")
"""With the key, these columns identify a pane. Its rows came late for its windows up to `shut`."""
_REVISION = {"revision": "sum(if(w <= shut, n, 0)) - CAST(bool_and(w <= shut) AS INTEGER)"}
"""The number of late rows, less one if all were late, since the first of those revised nothing."""


@dataclass(frozen=True)
class Panes:
    """Makes and merges the panes of one `<window>`. Two are equal if they compute the same."""

    grid: Grid
    definition: str
    aggregator: Aggregator = field(compare=False)

    @classmethod
    def of(cls, spec: WindowSpec, aggregator: Aggregator) -> Panes:
        definition = repr((spec.by, spec.time, spec.slide_s, *spec.aggregates.values()))
        return cls(Grid(spec), definition, aggregator)

    def start(
        self, rows: Table, watermarks: Column | None, delay_us: int | None, closed: int
    ) -> Table:
        """Group rows into panes. `watermarks` is the stage's watermark as of each row."""
        assignment = _assign(self.grid, rows["t_us"], watermarks, delay_us, closed)
        return _start(self, rows, *assignment)

    def merge(self, panes: Table) -> Table:
        """Merge the rows of state that are of the same pane."""
        return _merge(self, ByValue(panes)) if self.aggregator.mergeable else panes.sort_by("shut")

    def finish(self, state: Table, variables: Mapping[str, Any]) -> Table:
        """Return what `Aggregator.finish` does, with each window's `revision`."""
        if self.aggregator.mergeable:
            return _finish(self, ByValue(state))
        return self.aggregator.finish(state, _REVISION, variables)


class _Assignment(NamedTuple):
    """The pane of each row. Each column of a grouping costs time, so `first` and `shut` are given as
    distances from `last`, which are nearly always the same for all rows."""

    varying: Table
    """The column `last`, and each distance that is not the same for all rows."""
    constant: tuple[tuple[str, int], ...]
    """The name and the value of each other distance."""


@shared
def _assign(
    grid: Grid, times: Column, watermarks: Column | None, delay_us: int | None, closed: int
) -> _Assignment:
    first, last = grid.numbers(times)
    shut = pc.subtract(first, 1)
    if pc.min(shut).as_py() < closed:
        shut = pc.max_element_wise(shut, closed)
    if (
        watermarks is not None
        and delay_us is not None
        and _any_behind_cutoff(times, watermarks, delay_us)
    ):
        shut = pc.max_element_wise(shut, grid.each_ended(pc.subtract(watermarks, delay_us)))

    distances = {"first": pc.subtract(last, first), "shut": pc.subtract(last, shut)}
    if pc.min(distances["shut"]).as_py() < 0:
        distances["shut"] = pc.max_element_wise(distances["shut"], 0)
    varying = {"last": last}
    constant = []
    for name, values in distances.items():
        span = pc.min_max(values).as_py()
        if span["min"] < span["max"]:
            varying[name] = values
        else:
            constant.append((name, span["min"]))
    return _Assignment(pa.table(varying), tuple(constant))


def _any_behind_cutoff(times: Column, watermarks: Column, delay_us: int) -> bool:
    return bool(pc.any(pc.less(pc.add(times, delay_us), watermarks)).as_py())


@shared
def _start(
    window: Panes, rows: Table, varying: Table, constant: tuple[tuple[str, int], ...]
) -> Table:
    assigned = pa.table(tables.columns_of(rows) | tables.columns_of(varying))
    panes = _grouped_by_codes(window.aggregator, assigned, varying.column_names)
    distances = tables.columns_of(panes) | dict(constant)
    for name in "first", "shut":
        panes = tables.with_column(panes, name, pc.subtract(panes["last"], distances[name]))
    if "shut" in varying.column_names and window.aggregator.mergeable:
        panes = panes.sort_by("shut")

    keys = columns.keys_of(panes)
    at = window.grid.slots.address(panes["last"], columns.hashes(keys))
    return pa.table(tables.columns_of(panes) | {"key": keys, AT: at, UNTIL: panes["last"]})


def _grouped_by_codes(aggregator: Aggregator, rows: Table, group: Sequence[str]) -> Table:
    """Do as `Aggregator.start`. DuckDB groups by integers three times as fast as by text."""
    if rows.num_rows < _CODED_FROM_ROWS or not aggregator.mergeable or KEY in rows.column_names:
        return aggregator.start(rows, group)
    dictionaries = {}
    for name in columns.key_names(rows):
        if rows[name].type == pa.string():
            coded = encoded(rows[name])
            if key_parts.may_have_synonyms(coded.dictionary):
                return aggregator.start(rows, group)
            dictionaries[name] = coded
        elif rows[name].type != pa.int64():
            return aggregator.start(rows, group)
    for name, coded in dictionaries.items():
        rows = tables.with_column(rows, name, coded.indices)
    state = aggregator.start(rows, group)
    for name, coded in dictionaries.items():
        if not pa.types.is_null(state[name].type):
            state = tables.with_column(state, name, coded.dictionary.take(state[name]))
    return state


@shared
def _merge(window: Panes, panes: ByValue) -> Table:
    # Rows with a greater `shut` came later, and the order of arrival settles ties.
    return window.aggregator.merge(panes.table, (AT, UNTIL, "key", *_PANE)).sort_by("shut")


@shared
def _finish(window: Panes, state: ByValue) -> Table:
    return window.aggregator.finish(state.table, _REVISION, {})
