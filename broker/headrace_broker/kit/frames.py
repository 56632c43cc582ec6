"""Converts rows to and from Arrow, pandas and Polars frames. Each library is imported on demand."""

import sys
from typing import Any

_CLASSES = {"pyarrow": "Table", "pandas": "DataFrame", "polars": "DataFrame"}
_USUAL_NAMES = {"pa": "pyarrow", "pd": "pandas", "pl": "polars"}
_DAY_US = 86_400_000_000


def wanted(annotation: Any, scope: dict[str, Any]) -> str | None:
    """Return the library whose frame type a parameter's annotation names, or None."""
    if isinstance(annotation, str):
        prefix, _, name = annotation.rpartition(".")
        module = getattr(scope.get(prefix), "__name__", _USUAL_NAMES.get(prefix, prefix))
        module = module or getattr(scope.get(name), "__module__", "")
    else:
        module, name = getattr(annotation, "__module__", ""), getattr(annotation, "__name__", "")
    library = module.partition(".")[0]
    return library if _CLASSES.get(library) == name else None


def convert(rows: Any, library: str) -> Any:
    """Convert an Arrow table, or a list of objects, to that library's frame."""
    import pyarrow as pa

    from headrace_broker.kit import decimal_tags, objects

    table = rows if isinstance(rows, pa.Table) else objects.table_of(rows or [])
    if library == "pandas":
        return _to_pandas(table)  # It parses JSON, and makes a `Decimal` of what is tagged.
    table = decimal_tags.untagged_table(table)
    if library == "polars":
        import polars as pl

        columns = [as_durations(values) for values in table.columns]
        return pl.from_arrow(pa.table(columns, table.column_names))
    return table


def as_durations(values: Any) -> Any:
    """Convert intervals, which Polars lacks, unless one has months. Return all else as it is."""
    import pyarrow as pa

    if not pa.types.is_interval(values.type):
        return values
    intervals = values.to_pylist()
    if any(each and each.months for each in intervals):
        return values
    lengths_us = [each and each.days * _DAY_US + each.nanoseconds // 1000 for each in intervals]
    return pa.array(lengths_us, pa.duration("us"))


def _to_pandas(table: Any) -> Any:
    import pandas as pd
    import pyarrow as pa

    from headrace_broker.kit import objects

    columns = dict(zip(table.column_names, table.columns, strict=True))
    nested = [n for n, c in columns.items() if c.type.num_fields or objects.has_json(c.type)]
    frame = table.drop_columns(nested).to_pandas(date_as_object=False)
    nullable = {pa.int64(): pd.Int64Dtype(), pa.uint64(): pd.UInt64Dtype()}
    for position, (name, values) in enumerate(columns.items()):
        if name in nested:
            frame.insert(position, name, pd.Series(objects.values_of(values), dtype=object))
        elif values.type in nullable and values.null_count:
            # NumPy has no NULL for integers: pandas would make them doubles, and round 64-bit ids.
            frame[name] = nullable[values.type].__from_arrow__(values)
    return frame


def as_rows(table: Any) -> list[dict[str, Any]]:
    """Return an Arrow table as a list of objects."""
    from headrace_broker.kit import objects

    return objects.rows_of(table)


def as_table(result: Any) -> Any:
    """Return a frame as an Arrow table, or None if the result is not a frame."""
    if (pd := sys.modules.get("pandas")) and isinstance(result, pd.DataFrame | pd.Series):
        return _from_pandas(result)
    if (pl := sys.modules.get("polars")) and isinstance(result, pl.DataFrame):
        return result.to_arrow()
    if (pa := sys.modules.get("pyarrow")) and isinstance(result, pa.Table):
        return result
    return None


def _from_pandas(frame: Any) -> Any:
    import pandas as pd
    import pyarrow as pa

    from headrace_broker.kit import objects

    is_series = isinstance(frame, pd.Series)
    if is_series:
        frame = frame.to_frame("value" if frame.name in (None, *frame.index.names) else frame.name)
    if frame.columns.nlevels > 1:
        frame = frame.set_axis(["_".join(filter(None, map(str, name))) for name in frame], axis=1)
    # An unnamed integer index only numbers a frame's rows, but it holds a series' keys.
    is_meaningful = is_series or any(frame.index.names)
    is_row_number = not is_meaningful and pd.api.types.is_integer_dtype(frame.index)
    is_in_columns = {*frame.index.names} <= {*frame.columns}
    frame = frame.reset_index(drop=is_row_number or is_in_columns)
    columns = []
    for _, values in frame.items():
        dtype = getattr(values.dtype, "categories", values).dtype
        if isinstance(dtype, pd.PeriodDtype | pd.IntervalDtype):
            # Arrow would give their internal codes.
            columns.append(pa.array(values.astype(str).where(values.notna(), None)))
        elif pd.api.types.is_object_dtype(values.dtype):
            columns.append(objects.column_of(values.to_numpy(na_value=None).tolist()))
        else:
            columns.append(pa.array(values))
    return pa.table(columns, [str(name) for name in frame.columns])
