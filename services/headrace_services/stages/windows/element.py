"""The declaration of `<window>`."""

from collections.abc import Iterator
from typing import Annotated

from headrace_dscl.declare import (
    GROUP,
    NAME,
    NAMES,
    SPAN,
    ZONE,
    Attribute,
    Children,
    Element,
    Text,
)
from headrace_dscl.durations import format_duration
from headrace_dscl.errors import InvalidError
from headrace_dscl.expressions import Expression, paths
from headrace_dscl.expressions.tree import Node, literal
from headrace_engine.stages import Machine, State
from headrace_services.stages.timing import EventTimeStage
from headrace_services.stages.windows.spec import BOUNDS, WindowSpec

_OVERLAP_MAX = 10_000
"""The most sliding windows that one row may be in."""


class Aggregate(Element, kw_only=True, tag="aggregate"):
    """One column of a window's row."""

    name: Annotated[str, Attribute(NAME, "The column.")]
    value: Annotated[
        Expression, Text(GROUP, "An expression over exact aggregates, such as `max(t) - min(t)`.")
    ]


class Window(EventTimeStage, kw_only=True, tag="window"):
    """Folds rows into one for each key and span of time. A late row revises its window."""

    one_of = ("size", "gap")
    marks_absence = True
    time: Annotated[
        str, Attribute(NAME, "The column with the event's time. Its arrival, if left out.")
    ] = ""
    size: Annotated[float | None, Attribute(SPAN, "The span. Windows are counted from 1970.")] = (
        None
    )
    slide: Annotated[
        float | None, Attribute(SPAN, "How often one starts. As `size`, if left out.")
    ] = None
    gap: Annotated[
        float | None, Attribute(SPAN, "Sessions: a key's window ends with a pause this long.")
    ] = None
    timezone: Annotated[str, Attribute(ZONE, "Whose clocks the windows follow.")] = "UTC"
    by: Annotated[tuple[str, ...], Attribute(NAMES, "The columns of the key.")] = ()
    aggregates: Annotated[tuple[Aggregate, ...], Children(Aggregate)] = ()

    @property
    def splits(self) -> bool:
        return bool(self.by)

    def columns_read(self) -> list[str]:
        aggregated = [path for call in self._calls() for path in Expression("", call).paths]
        return [*filter(None, [self.time]), *self.by, *aggregated]

    def _calls(self) -> list[Node]:
        """Return the distinct aggregate calls."""
        nodes = (node for aggregate in self.aggregates for node in aggregate.value.tree.walk())
        return list(dict.fromkeys(node for node in nodes if node.op == "aggregate"))

    def label(self) -> str:
        spans = (format_duration(span) for span in (self.size, self.slide, self.gap) if span)
        return "-".join(["session" if self.gap else "window", *spans, *self.by])

    def state_layout(self) -> object:
        return self.time, self.size, self.slide, self.gap, self.timezone, self.by, self._calls()

    def problems(self) -> Iterator[InvalidError]:
        if self.gap and (self.slide or self.timezone != "UTC"):
            yield InvalidError(
                "sessions have no slide and no timezone", "use size, or leave them out"
            )
        if self.size and self.slide and not self.size / _OVERLAP_MAX <= self.slide <= self.size:
            yield InvalidError(
                f"slide must be from 1/{_OVERLAP_MAX:,} of size to all of it", "change either"
            )
        names = [*self.by, *BOUNDS, *(aggregate.name for aggregate in self.aggregates), "revision"]
        for name in dict.fromkeys(name for name in names if name and names.count(name) > 1):
            yield InvalidError(f"the window would have two columns named {name!r}", "rename one")
        for aggregate in self.aggregates:
            outside = aggregate.value.tree.rewrite(
                lambda node: literal(None) if node.op == "aggregate" else None
            )
            for name in Expression("", outside).paths:
                if not paths.can_read(name, (*self.by, *BOUNDS)):
                    yield InvalidError(
                        f"in {aggregate.name!r}, {name!r} has many values in a window",
                        f"aggregate it, as in max({name}), or add it to by",
                    )

    def machine(self, state: State) -> Machine:
        from headrace_services.stages.windows.fixed import FixedWindows
        from headrace_services.stages.windows.sessions import SessionWindows

        spec = WindowSpec(
            time=self.time,
            by=self.by,
            aggregates={aggregate.name: aggregate.value for aggregate in self.aggregates},
            size_s=self.size,
            slide_s=self.slide,
            gap_s=self.gap,
            timezone=self.timezone,
            watermark=self.watermark_policy(),
        )
        return SessionWindows(spec, state) if self.gap else FixedWindows(spec, state)
