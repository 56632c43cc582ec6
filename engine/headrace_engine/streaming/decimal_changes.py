"""Finds where a field changes between decimals and other values, so that a batch can end there.

One column for both would turn doubles and integers into decimals, or decimals into JSON. Arithmetic
on an event would then depend on the other events of its batch.
"""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import pyarrow as pa

from headrace_engine.log.segment_layout import read_schema
from headrace_engine.rows import decimal_paths
from headrace_engine.rows.tables import HIDDEN, Table


class DecimalChanges:
    """Follows the parts of one batch, and knows which of their fields are decimals."""

    def __init__(self) -> None:
        self._last: Any = None
        self._is_decimal: dict[str, bool] = {}
        """By path. It is filled only once a part has another schema than the first."""

    def admits(self, part: Table) -> bool:
        """Add a part and return True, unless it would mix decimals with other values in a field."""
        if self._last is None or part.schema == self._last:
            self._last = part.schema
            return True
        known = self._is_decimal or _leaves(self._last.serialize().to_pybytes())
        own = _leaves(part.schema.serialize().to_pybytes())
        if any(known.get(path, is_decimal) != is_decimal for path, is_decimal in own.items()):
            return False
        self._is_decimal = known | own
        self._last = part.schema
        return True


@lru_cache(512)
def _leaves(serialized: bytes) -> dict[str, bool]:
    """Return for each leaf of a schema that has a type whether that is a decimal."""

    def within(path: str, arrow: Any) -> Iterator[tuple[str, bool]]:
        if pa.types.is_list(arrow):
            yield from within(f"{path}[]", arrow.value_type)
        elif pa.types.is_struct(arrow):
            for member in arrow:
                yield from within(f"{path}.{member.name}", member.type)
        elif not pa.types.is_null(arrow):
            yield path, pa.types.is_decimal(arrow)

    leaves: dict[str, bool] = {}
    for field in read_schema(serialized):
        if field.name.startswith(HIDDEN):
            leaves |= dict.fromkeys(decimal_paths.paths_of(field.name, field.type), True)
        else:
            leaves.update(within(field.name, field.type))
    return leaves
