"""What the declaration of `<window>` passes to its machine."""

from collections.abc import Mapping

from msgspec import Struct

from headrace_dscl.expressions import Expression
from headrace_services.stages.timing import WatermarkPolicy

BOUNDS = ("window_start", "window_end")
"""The output columns that hold a window's start and end."""


class WindowSpec(Struct, frozen=True, kw_only=True):
    """The validated attributes of a `<window>`. It has either a `size_s` or a `gap_s`."""

    time: str
    """The column with the event time. If it is empty, the arrival time counts."""
    by: tuple[str, ...]
    aggregates: Mapping[str, Expression]
    """The expression of each output column, by the column's name."""
    size_s: float | None
    slide_s: float | None
    gap_s: float | None
    timezone: str
    watermark: WatermarkPolicy
