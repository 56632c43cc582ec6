"""Silences and inhibitions, the two reasons why a firing alert is not sent.

Both mean what they do in Prometheus Alertmanager. A silence is set by an operator, and mutes the
alerts that match it for a period. An inhibition is declared by a rule: while that rule fires for a
key, it mutes the alerts that it names wherever they agree with that key. A muted alert still fires
and resolves, and is sent if it is still firing when it ceases to be muted.
"""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from datetime import datetime
from fnmatch import translate
from functools import lru_cache
from typing import Annotated, NamedTuple, TypedDict

from msgspec import Meta, Struct, field

from headrace_dscl.declare import SPAN, ZONE
from headrace_dscl.elements.document import CRON, next_scheduled_time
from headrace_dscl.errors import InvalidError
from headrace_dscl.values import conform, format_time
from headrace_engine.runtime.scheduler import UnknownError
from headrace_engine.storage.keys import AlertKey
from headrace_engine.storage.state_tree import StateTree
from headrace_engine.system_clock import StepDetector
from headrace_services.alerting.records import Event, Firing

_ENDED_KEPT = 100
"""Silences that have ended are kept for a while, as it may be the system clock that is wrong."""
_Text = Annotated[str, Meta(max_length=1000)]


class Period(NamedTuple):
    """A span of time, in seconds since the epoch."""

    start: float
    end: float


ListedSilence = TypedDict(
    "ListedSilence",
    {
        "id": str,
        "match": dict[str, str | int | bool | None],
        "for": str,
        "starts": str | None,
        "schedule": str | None,
        "timezone": str,
        "by": str,
        "note": str,
        "active": bool,
        "from": str,
        "until": str,
    },
)
"""A `Silence` as the API shows it, with its id and its present or next period."""


class Silence(Struct, forbid_unknown_fields=True):
    """Mutes the alerts that match, once or on a schedule."""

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

    def period(self, now: float) -> Period | None:
        """Return the period that is in force now, or else the next, or None if none is left."""
        start = self.start
        lasts_s = SPAN.parse(self.lasts)
        if not self.schedule:
            return Period(start, start + lasts_s) if now < start + lasts_s else None
        begins = next_scheduled_time(self.schedule, self.timezone, max(now, start) - lasts_s)
        return Period(max(begins, start), begins + lasts_s) if begins else None

    def covers(self, alert: Firing) -> bool:
        return all(
            _matches(alert.event.label(name, alert.source.document), wanted)
            for name, wanted in self.match.items()
        )


def _matches(value: str | None, wanted: str | int | None) -> bool:
    if value is None or wanted is None:
        return value is wanted
    pattern = str(wanted).lower() if isinstance(wanted, bool) else str(wanted)
    return bool(_compiled(pattern).match(value))


@lru_cache(1024)
def _compiled(pattern: str) -> re.Pattern[str]:
    """Compile a glob in which only `*` is special, and `**` stands for a star."""
    escaped = re.sub(r"[\[?]|\*\*", lambda found: f"[{found[0][0]}]", pattern)
    return re.compile(translate(escaped))


class Silences:
    """Stores the silences, and tracks which are active.

    A silence that was given no start keeps its remaining length when the system clock is set.
    """

    def __init__(self, tree: StateTree, now: Callable[[], float]) -> None:
        self._tree = tree
        self._from_now = tree.child(AlertKey.SILENCES_FROM_NOW)
        """The ids of the silences that were given no start."""
        self._clock_steps = StepDetector(now)
        self.active: dict[str, Silence] = {}
        self._changes_at = 0.0
        self._shift(0.0, now())

    def is_stale(self, now: float) -> bool:
        """Return whether a silence may have begun or ended since the last `review`."""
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
        """Store a silence, which takes effect at the next `review`, and return its id.

        Raises `InvalidError`.
        """
        ZONE.parse(silence.timezone)
        CRON.parse(silence.schedule or "* * * * *")
        self._follow_clock(now)
        is_from_now = not silence.starts
        silence.starts = conform(silence.starts, "dateTime") or format_time(now - 1e-3)
        if not silence.period(now):
            raise InvalidError(
                "that silence has ended already", "let it start later or last longer"
            )
        name = os.urandom(6).hex()
        self._tree.set(name, silence)
        if is_from_now:
            self._from_now.set(name, True)
        return name

    def remove(self, name: str) -> None:
        if name not in self._tree.values:
            raise UnknownError(f"no silence has the id {name!r}")
        self._tree.drop(name)
        self._from_now.drop(name)

    def review(self, now: float) -> None:
        """Work out which silences are active, and delete the oldest of those that have ended."""
        self._follow_clock(now)
        self.active = {}
        self._changes_at = float("inf")
        ended = []
        for name, silence in self._all().items():
            period = silence.period(now)
            if not period:
                # Or else a clock that is set back would start it again.
                self._from_now.drop(name)
                ended.append((silence.start, name))
            elif period.start <= now:
                self.active[name] = silence
                self._changes_at = min(self._changes_at, period.end)
            else:
                self._changes_at = min(self._changes_at, period.start)
        for _, name in sorted(ended)[:-_ENDED_KEPT]:
            self.remove(name)

    def listing(self, now: float) -> list[ListedSilence]:
        """Return the silences that are active or yet to come."""
        listed = []
        for name, silence in self._all().items():
            if period := silence.period(now):
                listed.append(self._listed(name, silence, period))
        return listed

    def _listed(self, name: str, silence: Silence, period: Period) -> ListedSilence:
        return {
            "id": name,
            "match": silence.match,
            "for": silence.lasts,
            "starts": silence.starts,
            "schedule": silence.schedule,
            "timezone": silence.timezone,
            "by": silence.by,
            "note": silence.note,
            "active": name in self.active,
            "from": format_time(period.start),
            "until": format_time(period.end),
        }

    def reason(self, alert: Firing) -> str | None:
        """Return words that name an active silence that covers the alert, or None."""
        for name, silence in self.active.items():
            if silence.covers(alert):
                return f"silence {name}"
        return None


_Target = tuple[str, str]
"""A document, and the name of an alert of it that can be inhibited."""
_Inhibitor = tuple[str, tuple[str, ...]]
"""The name of an inhibiting alert, and the columns of its key."""
_KeyValues = tuple[str | None, ...]


class Inhibitions:
    """An index of the firing alerts that inhibit others. It is rebuilt at each start."""

    def __init__(self) -> None:
        self._firing_keys: dict[_Target, dict[_Inhibitor, Counter[_KeyValues]]] = defaultdict(
            lambda: defaultdict(Counter)
        )

    def count(self, alert: Firing, step: int) -> None:
        """Count an alert in when it fires (`step` is 1), or out when it resolves (-1)."""
        event = alert.event
        for name in alert.source.inhibits:
            keys = self._firing_keys[alert.source.document, name][event.name, tuple(event.key)]
            key = _key_values(event, event.key)
            keys[key] += step
            if not keys[key]:
                del keys[key]

    def reason(self, alert: Firing) -> str | None:
        """Return words that name a firing alert that inhibits this alert, or None."""
        event = alert.event
        inhibitors = self._firing_keys.get((alert.source.document, event.name), {})
        for (name, columns), keys in inhibitors.items():
            if keys and _key_values(event, columns) in keys:
                return f"alert {name}"
        return None


def _key_values(event: Event, names: Iterable[str]) -> _KeyValues:
    """Return some columns of an event in the form in which keys are compared."""
    from headrace_engine.rows.key_parts import canonical_text  # It imports Arrow.

    return tuple(text and canonical_text(text) for text in map(event.column, names))
