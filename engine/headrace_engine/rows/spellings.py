"""Finds the columns that a name reads, given that letter case is ignored where it can be."""

from collections.abc import Mapping
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc


def spellings_of(name: str, columns: Mapping[str, Any]) -> list[str]:
    """Return the columns that a name reads. Each row takes the first of them that is not NULL.

    There are several only if events spell one field differently. If any row has a value under both
    spellings, they are two fields, and the name reads only its own.
    """
    own: Any = columns.get(name)
    if name in columns and not (_is_array(own) and 0 < own.null_count < len(own)):
        return [name]
    lowered = name.lower()
    others = sorted(key for key in columns if key.lower() == lowered and key != name)
    if own is None:
        return others
    for other in map(columns.get, others):
        if not _is_array(other) or pc.any(pc.and_(own.is_valid(), pc.is_valid(other))).as_py():
            return [name]
    return [name, *others]


def _is_array(source: Any) -> bool:
    """Whether a column has been computed, and is not still a part of a query."""
    return isinstance(source, pa.Array | pa.ChunkedArray)
