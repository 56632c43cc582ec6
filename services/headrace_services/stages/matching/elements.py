"""The declarations of `<dedupe>`, `<previous>`, `<lookup>`, `<join>` and `<unnest>`."""

from collections.abc import Iterator
from typing import Annotated

from headrace_dscl.declare import DURATION, NAME, NAMES, SPAN, Attribute, Form, choice
from headrace_dscl.errors import InvalidError
from headrace_engine.stages import Machine, State, StatefulStage
from headrace_services.stages.timing import WEEK_S, EventTimeStage

Pairs = tuple[tuple[str, str], ...]
"""Column names, each on the stage's own stream and on the other. The digest of a join's state
spells them as plain tuples, so they cannot be records."""
_EQUALS = "\0"
"""Stands for an `=` that is outside backticks."""


def _pairs(text: str) -> Pairs:
    """Parse a list of columns: `a` is that column on both sides, and `a=b` is `a` here and `b` there."""
    error = InvalidError(
        f"{text!r} is not a list of columns", 'write it like "id" or "seller=id day"'
    )
    if text.count("`") % 2:
        raise error
    words = []
    for index, span in enumerate(text.split("`")):
        is_quoted = index % 2
        if is_quoted:
            words.append(span)
        else:
            words += span.replace("=", f" {_EQUALS} ").replace(",", " ").split()
    pairs = []
    while words:
        here = there = words.pop(0)
        if len(words) >= 2 and words[0] == _EQUALS:
            there = words[1]
            del words[:2]
        pairs.append((here, there))
    if not pairs or any(_EQUALS in pair for pair in pairs):
        raise error
    return tuple(pairs)


_PAIRS = Form("columns", _pairs, ())
_On = Annotated[
    Pairs, Attribute(_PAIRS, "The key's columns. `a=b` is `a` here and `b` in the other.")
]
_By = Annotated[tuple[str, ...], Attribute(NAMES, "The columns of the key.")]


class Dedupe(StatefulStage, kw_only=True, tag="dedupe"):
    """Keeps the first row of each key."""

    takes_tags = True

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
        from headrace_services.stages.matching.dedupe import DedupeMachine

        return DedupeMachine(
            state, by=self.by, time=self.time, within_s=self.within, retain_s=self.retain
        )


class Previous(StatefulStage, kw_only=True, tag="previous"):
    """Adds the key's last earlier value that was not NULL."""

    takes_tags = True
    marks_absence = True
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
        from headrace_services.stages.matching.previous import PreviousMachine

        return PreviousMachine(state, of=self.of, by=self.by, name=self.name)


class Lookup(StatefulStage, kw_only=True, tag="lookup"):
    """Adds the matching row of a table, or the latest of a stream; NULL if there is none."""

    takes_tags = True
    looks_up = True
    marks_absence = True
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
        from headrace_services.stages.matching.lookup import LookupMachine

        return LookupMachine(state, on=self.on, name=self.name)


class Join(EventTimeStage, kw_only=True, tag="join"):
    """Gives a row for each pair of a row and a partner: a row of another stream with the same key."""

    marks_absence = True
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
        from headrace_services.stages.matching.join import JoinMachine

        return JoinMachine(
            state,
            on=self.on,
            time=self.times[0] if self.times else ("", ""),
            within_s=self.within,
            name=self.name,
            is_left_join=self.type == "left",
            watermark=self.watermark_policy(),
        )


class Unnest(StatefulStage, kw_only=True, tag="unnest"):
    """Gives a row for each element of a list, and none for NULL or an empty list."""

    takes_tags = True
    keeps_state = False
    marks_absence = True
    column: Annotated[str, Attribute(NAME, "The list.")]
    name: Annotated[
        str, Attribute(NAME, "The column for the element. The list's own, if left out.", "as")
    ] = ""

    def label(self) -> str:
        return f"unnest-{self.column}"

    def machine(self, state: State) -> Machine:
        from headrace_services.stages.matching.unnest import UnnestMachine

        return UnnestMachine(state, of=self.column, name=self.name)
