"""Converts rows to and from Arrow, pandas and Polars frames. Each library is imported on demand."""

import sys
from typing import Any

_CLASSES = {"pyarrow": "Table", "pandas": "DataFrame", "polars": "DataFrame"}
_USUAL_NAMES = {"pa": "pyarrow", "pd": "pandas", "pl": "polars"}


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

    if isinstance(rows, pa.Table):
        table = rows
    elif rows:
        table = pa.Table.from_struct_array(pa.array(rows))
    else:
        table = pa.table({})
    if library == "polars":
        import polars as pl

        return pl.from_arrow(table)
    if library == "pandas":
        import pandas as pd

        frame = table.to_pandas(date_as_object=False)
        for name, values in zip(table.column_names, table.columns, strict=True):
            # NumPy has no NULL for integers: pandas would make them doubles, and round 64-bit ids.
            if values.type == pa.int64() and values.null_count:
                frame[name] = pd.Int64Dtype().__from_arrow__(values)
        return frame
    return table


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
    for name, kind in frame.dtypes.items():
        dtype = getattr(kind, "categories", frame[name]).dtype
        # Arrow would give the internal codes of periods and intervals.
        if isinstance(dtype, pd.PeriodDtype | pd.IntervalDtype):
            frame[name] = frame[name].astype(str).where(frame[name].notna(), None)
    return pa.Table.from_pandas(frame, preserve_index=False)
