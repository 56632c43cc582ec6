"""Why a firing alert is not sent: a silence, or another alert that inhibits it."""

import os
import re
from collections import Counter, defaultdict
from datetime import datetime
from fnmatch import translate
from functools import lru_cache
from typing import Annotated, Any
from zoneinfo import ZoneInfo

from cronsim import CronSim
from msgspec import Meta, Struct, field, to_builtins

from headrace_dscl.declare import SPAN, ZONE
from headrace_dscl.elements.document import CRON
from headrace_dscl.errors import InvalidError
from headrace_dscl.values import conform, format_time
from headrace_engine.place import Place
from headrace_engine.runs import UnknownError
from headrace_services.alerts.records import Firing

_Text = Annotated[str, Meta(max_length=1000)]


class Silence(Struct, forbid_unknown_fields=True):
    match: Annotated[
        dict[_Text, _Text | int | bool],
        Meta(
            min_length=1,
            max_length=50,
            description="name, severity, document, run, or columns of the key or the row. * is any text.",
        ),
    ]
    lasts: Annotated[str, Meta(description="How long it lasts, each time.")] = field(name="for")
    starts: Annotated[str | None, Meta(description="A time. Now, if left out.")] = None
    schedule: Annotated[str | None, Meta(description="Cron: when it begins again.")] = None
    timezone: str = "UTC"
    by: _Text = ""
    note: _Text = ""

    def span(self, now: float) -> tuple[float, float] | None:
        """The time that it covers now or next."""
        start, lasts_s = (
            datetime.fromisoformat(self.starts or "").timestamp(),
            SPAN.parse(self.lasts),
        )
        if self.schedule:
            after = datetime.fromtimestamp(max(now, start) - lasts_s, ZoneInfo(self.timezone))
            turn = next(CronSim(self.schedule, after), None)
            return (max(turn.timestamp(), start), turn.timestamp() + lasts_s) if turn else None
        return (start, start + lasts_s) if now < start + lasts_s else None

    def covers(self, alert: Firing) -> bool:
        return all(
            (value := alert.event.label(name, alert.source.document)) is not None
            and _fits(value, str(wanted).lower() if isinstance(wanted, bool) else str(wanted))
            for name, wanted in self.match.items()
        )


def _fits(text: str, pattern: str) -> bool:
    return bool(_compiled(pattern).match(text))


@lru_cache(1024)
def _compiled(pattern: str) -> re.Pattern[str]:
    return re.compile(translate(re.sub(r"[\[?]", r"[\g<0>]", pattern)))


class Silences:
    def __init__(self, place: Place) -> None:
        self._place = place
        self.active: dict[str, Silence] = {}
        self.changes_at = 0.0

    def _all(self) -> dict[str, Silence]:
        found = {name: self._place.get(name, Silence) for name in self._place.values}
        return {name: silence for name, silence in found.items() if silence}

    def add(self, silence: Silence, now: float) -> str:
        """Raises `InvalidError`."""
        ZONE.parse(silence.timezone)
        CRON.parse(silence.schedule or "* * * * *")
        silence.starts = conform(silence.starts, "dateTime") or format_time(now - 1e-3)
        if not silence.span(now):
            raise InvalidError(
                "that silence has ended already", "let it start later or last longer"
            )
        self._place.set(name := os.urandom(6).hex(), silence)
        return name

    def remove(self, name: str) -> None:
        if name not in self._place.values:
            raise UnknownError(f"no silence has the id {name!r}")
        self._place.drop(name)

    def review(self, now: float) -> None:
        self.active, self.changes_at = {}, float("inf")
        for name, silence in self._all().items():
            if not (span := silence.span(now)):
                self._place.drop(name)
                continue
            if is_active := span[0] <= now:
                self.active[name] = silence
            self.changes_at = min(self.changes_at, span[is_active])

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
