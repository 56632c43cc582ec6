"""The declaration of `<window>`."""

from collections.abc import Iterator
from typing import Annotated

from headrace_dscl.declare import (
    DURATION,
    GROUP,
    NAME,
    NAMES,
    SPAN,
    Attribute,
    Children,
    Element,
    Text,
)
from headrace_dscl.durations import format_duration
from headrace_dscl.errors import InvalidError
from headrace_dscl.expressions import Expression
from headrace_dscl.expressions.tree import literal
from headrace_engine.stages import Machine, StatefulStage

BOUNDS = ("window_start", "window_end")


class Aggregate(Element, kw_only=True, tag="aggregate"):
    """One column of a window's row."""

    name: Annotated[str, Attribute(NAME, "The column.")]
    value: Annotated[
        Expression, Text(GROUP, "An expression over exact aggregates, such as `max(t) - min(t)`.")
    ]


class Window(StatefulStage, kw_only=True, tag="window"):
    """Folds rows into one for each key and span of time. A late row revises its window."""

    time: Annotated[
        str, Attribute(NAME, "The column with the event's time. Its arrival, if left out.")
    ] = ""
    size: Annotated[float, Attribute(SPAN, "The span. Windows are counted from 1970 in UTC.")]
    by: Annotated[tuple[str, ...], Attribute(NAMES, "The columns of the key.")] = ()
    lateness: Annotated[
        float | None,
        Attribute(
            DURATION,
            "How far the clock must pass a window's end to close it. If left out: 5 s on a live stream, and the end of a file.",
        ),
    ] = None
    idle: Annotated[
        float,
        Attribute(
            DURATION, "On a live stream: after this long with no row, the clock runs on by itself."
        ),
    ] = 10.0
    retain: Annotated[
        float, Attribute(DURATION, "How long a closed window can be revised, in wall time.")
    ] = 7 * 86_400.0
    aggregates: Annotated[tuple[Aggregate, ...], Children(Aggregate)] = ()

    def label(self) -> str:
        return "-".join(["window", format_duration(self.size), *self.by])

    def state_layout(self) -> object:
        calls = [
            node for a in self.aggregates for node in a.value.tree.walk() if node.op == "aggregate"
        ]
        return self.time, self.size, self.by, list(dict.fromkeys(calls))

    def problems(self) -> Iterator[InvalidError]:
        names = [*self.by, *BOUNDS, *(aggregate.name for aggregate in self.aggregates), "revision"]
        for name in dict.fromkeys(name for name in names if name and names.count(name) > 1):
            yield InvalidError(f"the window would have two columns named {name!r}", "rename one")
        for aggregate in self.aggregates:
            outside = aggregate.value.tree.rewrite(
                lambda node: literal(None) if node.op == "aggregate" else None
            )
            for name in Expression("", outside).named("name"):
                if name.lower() not in (*map(str.lower, self.by), *BOUNDS):
                    yield InvalidError(
                        f"in {aggregate.name!r}, {name!r} has many values in a window",
                        f"aggregate it, as in max({name}), or add it to by",
                    )

    def machine(self) -> Machine:
        from headrace_services.windows.machine import Windows

        return Windows(self)
