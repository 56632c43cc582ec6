"""Notices an answer in which arithmetic on doubles may have rounded an integer."""

from collections.abc import Iterator
from typing import NamedTuple

import duckdb
import pyarrow as pa
import pyarrow.compute as pc

from headrace_dscl.shapes import EXACT_IN_DOUBLE
from headrace_engine.rows.tables import Table
from headrace_services.warehouse.mixed.numbers import MAY_HAVE_ROUNDED


class Trial(NamedTuple):
    """What a query has given with DuckDB's own arithmetic on doubles."""

    has_long_doubles: bool
    whole_answer: Table | None
    """The answer, if it came in one part."""


def tried(parts: Iterator[Table]) -> Trial:
    """Look through an answer, without holding more than one part of it."""
    whole_answer = None
    try:
        for index, rows in enumerate(parts):
            if _has_long_doubles(rows):
                return Trial(True, None)
            whole_answer = None if index else rows
    except (duckdb.Error, pa.ArrowException, OSError) as error:
        if MAY_HAVE_ROUNDED not in str(error):
            raise
        return Trial(True, None)
    return Trial(False, whole_answer)


def _has_long_doubles(rows: Table) -> bool:
    """Return whether an answer has a double that may be a 64-bit integer, rounded."""
    sizes = (pc.abs(column) for column in rows.columns if column.type == pa.float64())
    return any(
        pc.any(
            pc.and_(pc.greater_equal(size, float(EXACT_IN_DOUBLE)), pc.less_equal(size, 2.0**64))
        ).as_py()
        for size in sizes
    )
