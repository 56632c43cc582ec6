"""The layout of the stream of dead letters, to which pipelines and sinks append."""

from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa

from headrace_dscl.shapes import JSON, TEXT
from headrace_engine.rows import tables
from headrace_engine.rows.tables import Table

_COLUMNS = "id", "stream", "run", "activity", "reason", "record"


def dead_letters(letters: Sequence[Mapping[str, Any]], arrived: int) -> Table:
    """Return events for the stream of dead letters, with the arrival time `arrived` in microseconds.

    A letter's `record` is the rejected row, or the text that could not be parsed. Every other field
    is text.
    """
    given_names = [name for letter in letters for name in letter]
    columns = {}
    for name in dict.fromkeys([*_COLUMNS, *given_names]):
        values = [letter.get(name) for letter in letters]
        columns[name] = tables.column_of(values, JSON if name == "record" else TEXT)
    columns[tables.ARRIVED] = tables.repeat(arrived, len(letters))
    return pa.table(columns)
