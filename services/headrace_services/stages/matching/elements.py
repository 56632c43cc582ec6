"""The declarations of those stages."""

from collections.abc import Iterator
from typing import Annotated

from headrace_dscl.declare import DURATION, NAME, NAMES, SPAN, Attribute, Form, choice
from headrace_dscl.errors import InvalidError
from headrace_engine.stages import Machine, State, StatefulStage
from headrace_services.stages.timing import WEEK_S, Timed

Pairs = tuple[tuple[str, str], ...]


def _pairs(text: str) -> Pairs:
    """`a` is the column of that name on both sides, and `a=b` is `a` here and `b` there."""
    spans = text.split("`")
    spans[::2] = [span.replace("=", " \0 ") for span in spans[::2]]
    words = [
        word
        for place, span in enumerate(spans)
        for word in ([span] if place % 2 else span.replace(",", " ").split())
    ]
    pairs = []
    while words and len(spans) % 2:
        size = 3 if words[1:2] == ["\0"] else 1
        pairs.append((words[0], [*words, "\0"][size - 1]))
        del words[:size]
    if not pairs or any("\0" in pair for pair in pairs):
        raise InvalidError(
            f"{text!r} is not a list of columns", 'write it like "id" or "seller=id day"'
        )
    return tuple(pairs)


_PAIRS = Form("columns", _pairs, ())
_On = Annotated[
    Pairs, Attribute(_PAIRS, "The key's columns. `a=b` is `a` here and `b` in the other.")
]
_By = Annotated[tuple[str, ...], Attribute(NAMES, "The columns of the key.")]


class Dedupe(StatefulStage, kw_only=True, tag="dedupe"):
    """Keeps the first row of each key."""

    by: _By
    within: Annotated[
        float | None,
        Attribute(SPAN, "A row this far from each that was kept is new again. Never, if left out."),
    ] = None
    time: Annotated[
        str, Attribute(NAME, "The column that `within` counts by. The arrival, if left out.")
    ] = ""
    retain: Annotated[
        float,
        Attribute(
            DURATION, "With `time`: how long beyond `within` a key is remembered, in wall time."
        ),
    ] = WEEK_S

    @property
    def splits(self) -> bool:
        return True

    def label(self) -> str:
        return "-".join(["dedupe", *self.by])

    def state_layout(self) -> object:
        return self.by, self.within, self.time

    def problems(self) -> Iterator[InvalidError]:
        if self.time and not self.within:
            yield InvalidError("time is what within counts by", 'add within="24h", or leave it out')

    def machine(self, state: State) -> Machine:
        from headrace_services.stages.matching.dedupe import Deduplicating

        return Deduplicating(self, state)


class Previous(StatefulStage, kw_only=True, tag="previous"):
    """Adds the key's last earlier value that was not NULL."""

    of: Annotated[str, Attribute(NAME, "The column.")]
    by: _By = ()
    name: Annotated[str, Attribute(NAME, "The column to add.", "as")]

    @property
    def splits(self) -> bool:
        return bool(self.by)

    def label(self) -> str:
        return f"previous-{self.name}"

    def state_layout(self) -> object:
        return self.of, self.by

    def machine(self, state: State) -> Machine:
        from headrace_services.stages.matching.previous import Lagging

        return Lagging(self, state)


class Lookup(StatefulStage, kw_only=True, tag="lookup"):
    """Adds the matching row of a table, or the latest of a stream; NULL if there is none."""

    looks_up = True
    source: Annotated[str, Attribute(NAME, "A table of the operator's, or else a stream.", "from")]
    on: _On
    name: Annotated[str, Attribute(NAME, "The column to add.", "as")]

    def label(self) -> str:
        return f"lookup-{self.name}"

    def state_layout(self) -> object:
        return self.source, [there for _, there in self.on]

    def streams_read(self) -> tuple[str, ...]:
        return (self.source,)

    def machine(self, state: State) -> Machine:
        from headrace_services.stages.matching.lookup import LookingUp

        return LookingUp(self, state)


class Join(Timed, kw_only=True, tag="join"):
    """Gives a row for each pair of a row and a partner: a row of another stream with the same key."""

    source: Annotated[str, Attribute(NAME, "The other stream.", "with")]
    on: _On
    times: Annotated[
        Pairs,
        Attribute(_PAIRS, "The column with the time, or `a=b`. The arrival, if left out.", "time"),
    ] = ()
    within: Annotated[
        float | None,
        Attribute(DURATION, "The most that their times differ, either way. Any, if left out."),
    ] = None
    name: Annotated[str, Attribute(NAME, "The column for the partner.", "as")]
    type: Annotated[
        str,
        Attribute(
            choice("inner", "left"), "With left, a row without a partner is kept, with NULL."
        ),
    ] = "inner"

    @property
    def splits(self) -> bool:
        return True

    def label(self) -> str:
        return f"join-{self.name}"

    def state_layout(self) -> object:
        return self.source, self.on, self.times, self.within, self.type

    def streams_read(self) -> tuple[str, ...]:
        return (self.source,)

    def problems(self) -> Iterator[InvalidError]:
        if len(self.times) > 1:
            yield InvalidError("a join has one time", 'write time="ts", or time="paid=refunded"')
        if self.type == "left" and self.within is None:
            yield InvalidError(
                "a left join must know how long to wait for a partner", 'add within="1h"'
            )

    def machine(self, state: State) -> Machine:
        from headrace_services.stages.matching.join import Joining

        return Joining(self, state)


class Unnest(StatefulStage, kw_only=True, tag="unnest"):
    """Gives a row for each element of a list, and none for NULL or an empty list."""

    keeps_state = False
    column: Annotated[str, Attribute(NAME, "The list.")]
    name: Annotated[
        str, Attribute(NAME, "The column for the element. The list's own, if left out.", "as")
    ] = ""

    def label(self) -> str:
        return f"unnest-{self.column}"

    def machine(self, state: State) -> Machine:
        from headrace_services.stages.matching.unnest import Unnesting

        return Unnesting(self, state)
