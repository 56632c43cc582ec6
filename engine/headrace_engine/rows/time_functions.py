"""Gives DuckDB the reader of times, as the functions that `expressions/time_sql.py` calls."""

import re
from collections.abc import Callable

import duckdb
import pyarrow as pa
import pyarrow.compute as pc
from duckdb.func import FunctionNullHandling, PythonUDFType

from headrace_dscl.expressions import time_sql
from headrace_dscl.times import zones
from headrace_dscl.times.errors import UnreadableTimeError
from headrace_dscl.values import show
from headrace_engine.rows.schema import Column
from headrace_engine.rows.times import TimeReader, evident_times

_REFUSAL = re.compile(rf"{UnreadableTimeError.__name__}: (.*)")


def register(connection: duckdb.DuckDBPyConnection) -> None:
    """Define the functions on a connection. Each takes one argument, of any type."""
    for name, as_clock in (time_sql.READ_TIME, False), (time_sql.READ_CLOCK, True):
        reader = TimeReader(as_clock=as_clock)
        gives = "TIMESTAMP" if as_clock else "TIMESTAMPTZ"
        _define(connection, name, _strictly(reader), gives)
        _define(connection, f"try_{name}", reader.read, gives)
    _define(connection, time_sql.EVIDENT_TIME, evident_times, "TIMESTAMPTZ")
    _define(connection, time_sql.FIX_ZONES, _with_fixed_zones, "VARCHAR")


def refusal_in(message: str) -> str | None:
    """Return the reader's refusal, if that is what an error of DuckDB reports."""
    found = _REFUSAL.search(message)
    return found[1] if found else None


def _define(
    connection: duckdb.DuckDBPyConnection,
    name: str,
    function: Callable[[Column], Column],
    gives: str,
) -> None:
    connection.create_function(
        name,
        lambda values: function(values),  # DuckDB would take annotations for SQL types.
        return_type=duckdb.sqltype(gives),
        type=PythonUDFType.ARROW,
        null_handling=FunctionNullHandling.SPECIAL,
    )


def _strictly(reader: TimeReader) -> Callable[[Column], Column]:
    """Return a function that reads a column, and raises for the first value that is refused."""

    def read(values: Column) -> Column:
        found = reader.read(values)
        if found.null_count > values.null_count:
            value = values.filter(pc.is_null(found)).drop_null()[0].as_py()
            raise UnreadableTimeError(f"{show(value)} is not a time: {reader.refusal(value)}")
        return found

    return read


def _with_fixed_zones(texts: Column) -> Column:
    """Write each abbreviation of a zone as its offset, in a form that `%Z` takes."""
    distinct = texts.unique()
    fixed = [text and zones.with_offsets(text) for text in distinct.to_pylist()]
    return pa.array(fixed, pa.string()).take(pc.index_in(texts, distinct))
