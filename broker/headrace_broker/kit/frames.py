"""Arrow, pandas and Polars frames for the functions that ask for them. Each is imported only then."""

import sys
from typing import Any

_CLASSES = {"pyarrow": "Table", "pandas": "DataFrame", "polars": "DataFrame"}
_USUAL_NAMES = {"pa": "pyarrow", "pd": "pandas", "pl": "polars"}


def wanted(annotation: Any, scope: dict[str, Any]) -> str | None:
    """The library whose frame an annotation names, if any."""
    if isinstance(annotation, str):
        prefix, _, name = annotation.rpartition(".")
        module = getattr(scope.get(prefix), "__name__", _USUAL_NAMES.get(prefix, prefix))
        module = module or getattr(scope.get(name), "__module__", "")
    else:
        module, name = getattr(annotation, "__module__", ""), getattr(annotation, "__name__", "")
    library = module.partition(".")[0]
    return library if _CLASSES.get(library) == name else None


def convert(rows: Any, library: str) -> Any:
    """An Arrow table, or a list of objects, as that library's frame."""
    import pyarrow as pa

    table = (
        rows
        if isinstance(rows, pa.Table)
        else pa.Table.from_struct_array(pa.array(rows))
        if rows
        else pa.table({})
    )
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
    """A frame as an Arrow table, and None for anything else."""
    if (pd := sys.modules.get("pandas")) and isinstance(result, pd.DataFrame | pd.Series):
        return _from_pandas(result)
    if (pl := sys.modules.get("polars")) and isinstance(result, pl.DataFrame):
        return result.to_arrow()
    return result if (pa := sys.modules.get("pyarrow")) and isinstance(result, pa.Table) else None


def _from_pandas(frame: Any) -> Any:
    import pandas as pd
    import pyarrow as pa

    if is_series := isinstance(frame, pd.Series):
        frame = frame.to_frame("value" if frame.name in (None, *frame.index.names) else frame.name)
    if frame.columns.nlevels > 1:
        frame = frame.set_axis(["_".join(filter(None, map(str, name))) for name in frame], axis=1)
    # Numbers with no name are the places that a frame's rows had, but a series' keys.
    is_idle = not (is_series or any(frame.index.names)) and pd.api.types.is_integer_dtype(
        frame.index
    )
    frame = frame.reset_index(drop=is_idle or {*frame.index.names} <= {*frame.columns})
    for name, kind in frame.dtypes.items():
        # Arrow would give their codes.
        if isinstance(
            getattr(kind, "categories", frame[name]).dtype, pd.PeriodDtype | pd.IntervalDtype
        ):
            frame[name] = frame[name].astype(str).where(frame[name].notna(), None)
    return pa.Table.from_pandas(frame, preserve_index=False)
