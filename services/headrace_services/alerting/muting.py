"""Why a firing alert is not sent: a silence, or another alert that inhibits it."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable
from datetime import datetime
from fnmatch import translate
from functools import lru_cache
from typing import Annotated, Any

from msgspec import Meta, Struct, field, to_builtins

from headrace_dscl.declare import SPAN, ZONE
from headrace_dscl.elements.document import CRON, turn_after
from headrace_dscl.errors import InvalidError
from headrace_dscl.values import conform, format_time
from headrace_engine.runtime.scheduler import UnknownError
from headrace_engine.storage.keys import AlertKey
from headrace_engine.storage.state_tree import StateTree
from headrace_engine.system_clock import StepDetector
from headrace_services.alerting.records import Firing

_ENDED_KEPT = 100
"""Silences that have ended are kept for a while, as it may be the system clock that is wrong."""
_Text = Annotated[str, Meta(max_length=1000)]


class Silence(Struct, forbid_unknown_fields=True):
    match: Annotated[
        dict[_Text, _Text | int | bool | None],
        Meta(
            min_length=1,
            max_length=50,
            description="name, severity, document, run, or columns of the key or the row. "
            "* is any text, ** is a star, and null is no value.",
        ),
    ]
    lasts: Annotated[str, Meta(description="How long it lasts, each time.")] = field(name="for")
    starts: Annotated[str | None, Meta(description="A time. Now, if left out.")] = None
    schedule: Annotated[str | None, Meta(description="Cron: when it begins again.")] = None
    timezone: str = "UTC"
    by: _Text = ""
    note: _Text = ""

    @property
    def start(self) -> float:
        return datetime.fromisoformat(self.starts or "").timestamp()

    def span(self, now: float) -> tuple[float, float] | None:
        """The time that it covers now or next."""
        start, lasts_s = self.start, SPAN.parse(self.lasts)
        if self.schedule:
            turn = turn_after(self.schedule, self.timezone, max(now, start) - lasts_s)
            return (max(turn, start), turn + lasts_s) if turn else None
        return (start, start + lasts_s) if now < start + lasts_s else None

    def covers(self, alert: Firing) -> bool:
        return all(
            _fits(alert.event.label(name, alert.source.document), wanted)
            for name, wanted in self.match.items()
        )


def _fits(value: str | None, wanted: str | int | None) -> bool:
    if value is None or wanted is None:
        return value is wanted
    pattern = str(wanted).lower() if isinstance(wanted, bool) else str(wanted)
    return bool(_compiled(pattern).match(value))


@lru_cache(1024)
def _compiled(pattern: str) -> re.Pattern[str]:
    escaped = re.sub(r"[\[?]|\*\*", lambda found: f"[{found[0][0]}]", pattern)
    return re.compile(translate(escaped))


class Silences:
    """The operator's silences. One that was given no start keeps its length when the system clock is set."""

    def __init__(self, tree: StateTree, now: Callable[[], float]) -> None:
        self._tree = tree
        self._from_now = tree.child(AlertKey.SILENCES_FROM_NOW)
        self._clock_steps = StepDetector(now)
        self.active: dict[str, Silence] = {}
        self._changes_at = 0.0
        self._shift(0.0, now())

    def is_stale(self, now: float) -> bool:
        """Whether `active` needs a review."""
        self._follow_clock(now)
        return now >= self._changes_at

    def _follow_clock(self, now: float) -> None:
        if step_s := self._clock_steps.check():
            self._shift(step_s, now)
            self._changes_at = -float("inf")

    def _shift(self, step_s: float, now: float) -> None:
        """Move the start of each silence that was given none, to no later than now."""
        for name, silence in self._all().items():
            if name in self._from_now.values and (step_s or silence.start > now):
                silence.starts = format_time(min(silence.start + step_s, now - 1e-3))
                self._tree.set(name, silence)

    def _all(self) -> dict[str, Silence]:
        found = {name: self._tree.get(name, Silence) for name in self._tree.values}
        return {name: silence for name, silence in found.items() if silence}

    def add(self, silence: Silence, now: float) -> str:
        """Raises `InvalidError`."""
        ZONE.parse(silence.timezone)
        CRON.parse(silence.schedule or "* * * * *")
        self._follow_clock(now)
        is_from_now = not silence.starts
        silence.starts = conform(silence.starts, "dateTime") or format_time(now - 1e-3)
        if not silence.span(now):
            raise InvalidError(
                "that silence has ended already", "let it start later or last longer"
            )
        self._tree.set(name := os.urandom(6).hex(), silence)
        if is_from_now:
            self._from_now.set(name, True)
        return name

    def remove(self, name: str) -> None:
        if name not in self._tree.values:
            raise UnknownError(f"no silence has the id {name!r}")
        self._tree.drop(name)
        self._from_now.drop(name)

    def review(self, now: float) -> None:
        self._follow_clock(now)
        self.active, self._changes_at = {}, float("inf")
        ended = []
        for name, silence in self._all().items():
            if not (span := silence.span(now)):
                # Or else a clock that is set back would start it again.
                self._from_now.drop(name)
                ended.append((silence.start, name))
                continue
            if is_active := span[0] <= now:
                self.active[name] = silence
            self._changes_at = min(self._changes_at, span[is_active])
        for _, name in sorted(ended)[:-_ENDED_KEPT]:
            self.remove(name)

    def listing(self, now: float) -> list[dict[str, Any]]:
        return [
            {"id": name, **to_builtins(silence), "active": name in self.active}
            | {"from": format_time(span[0]), "until": format_time(span[1])}
            for name, silence in self._all().items()
            if (span := silence.span(now))
        ]

    def reason(self, alert: Firing) -> str | None:
        return next((f"silence {n}" for n, one in self.active.items() if one.covers(alert)), None)


class Inhibitions:
    def __init__(self) -> None:
        self._keys: dict[
            tuple[str, str], dict[tuple[str, tuple[str, ...]], Counter[tuple[str | None, ...]]]
        ] = defaultdict(lambda: defaultdict(Counter))
        """By document and inhibited name; by inhibitor and its key's columns: the keys that fire."""

    def count(self, alert: Firing, step: int) -> None:
        event = alert.event
        for name in alert.source.inhibits:
            keys = self._keys[alert.source.document, name][event.name, tuple(event.key)]
            keys[key := tuple(map(event.column, event.key))] += step
            if not keys[key]:
                del keys[key]

    def reason(self, alert: Firing) -> str | None:
        event = alert.event
        for (name, by), keys in self._keys.get((alert.source.document, event.name), {}).items():
            if keys and tuple(map(event.column, by)) in keys:
                return f"alert {name}"
        return None
