"""The attributes that the stages with a watermark share: `<window>` and `<join>`."""

from typing import Annotated

from msgspec import Struct

from headrace_dscl.declare import DURATION, Attribute
from headrace_engine.stages import StatefulStage

WEEK_S = 7 * 86_400.0


class WatermarkPolicy(Struct, frozen=True):
    """How a stage's watermark advances, and how long late rows are accepted."""

    delay_s: float | None
    """How far the cutoff trails the watermark (`lateness`), or None for the default."""
    idle_s: float
    """After this long with no row, event time advances with the wall clock (`idle`)."""
    allowed_lateness_s: float
    """For how long, in wall time, a late row can revise a result that has closed (`retain`)."""


class EventTimeStage(StatefulStage, kw_only=True):
    """The base of the declarations whose machines hold rows back until the cutoff passes."""

    takes_tags = True
    holds_rows = True
    lateness: Annotated[
        float | None,
        Attribute(
            DURATION,
            "How far the watermark must pass an end to close it. If left out: 5 s on a live stream, and the end of a file.",
        ),
    ] = None
    idle: Annotated[
        float,
        Attribute(
            DURATION,
            "On a live stream: after this long with no row, the watermark runs on by itself.",
        ),
    ] = 10.0
    retain: Annotated[
        float, Attribute(DURATION, "How long what has closed can be revised, in wall time.")
    ] = WEEK_S

    def revises_for_s(self) -> float:
        return self.retain

    def watermark_policy(self) -> WatermarkPolicy:
        return WatermarkPolicy(self.lateness, self.idle, self.retain)
