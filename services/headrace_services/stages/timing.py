"""What the declarations of the stages that wait for event time share."""

from typing import Annotated

from headrace_dscl.declare import DURATION, Attribute
from headrace_engine.stages import StatefulStage

WEEK_S = 7 * 86_400.0


class Timed(StatefulStage, kw_only=True):
    holds_rows = True
    lateness: Annotated[
        float | None,
        Attribute(
            DURATION,
            "How far the clock must pass an end to close it. If left out: 5 s on a live stream, and the end of a file.",
        ),
    ] = None
    idle: Annotated[
        float,
        Attribute(
            DURATION, "On a live stream: after this long with no row, the clock runs on by itself."
        ),
    ] = 10.0
    retain: Annotated[
        float, Attribute(DURATION, "How long what has closed can be revised, in wall time.")
    ] = WEEK_S

    def revises_for_s(self) -> float:
        return self.retain
