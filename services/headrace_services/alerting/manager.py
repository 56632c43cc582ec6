"""The desk reads the stream `alerts`, knows which are firing, and fills the channels' outboxes.

How far it has read commits with all that follows from it, so each event makes its notices once.
"""

import asyncio
from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache, partial
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import msgspec
import pyarrow as pa
from msgspec.structs import replace

from headrace_dscl.errors import InvalidError
from headrace_dscl.values import format_time
from headrace_engine.engine import Engine
from headrace_engine.listeners import Listeners
from headrace_engine.log.streams import EncodedBatch
from headrace_engine.rows import jsonrows, tables
from headrace_engine.rows.tables import Table
from headrace_engine.stages import ALERTS
from headrace_engine.storage.keys import AlertKey
from headrace_engine.storage.state_tree import StateTree
from headrace_engine.tasks import Condition, Scope
from headrace_engine.workflow.alerting import Retirement
from headrace_services.alerting.config import ChannelConfig
from headrace_services.alerting.element import Source
from headrace_services.alerting.events import SOURCE
from headrace_services.alerting.history import History
from headrace_services.alerting.muting import Inhibitions, Silences
from headrace_services.alerting.outbox import Outbox
from headrace_services.alerting.records import Event, Firing, Notice

if TYPE_CHECKING:
    from headrace_services.alerting.channels import Channel

_EVENTS_AT_ONCE = 1000
_TICK_S, _CLOSE_S = 0.5, 2.0
_Order = tuple[int, Retirement]


class AlertManager:
    def __init__(
        self,
        engine: Engine,
        tree: StateTree,
        channels: "Mapping[str, Channel]",
        tasks: asyncio.TaskGroup,
    ) -> None:
        self._engine, self._tree, self.channels, self._tasks = engine, tree, channels, tasks
        self._stream, self._stored = engine.log[ALERTS], tree.child(AlertKey.FIRING)
        self._condition, self._has_freed = Condition(), False
        self.events: Listeners[Event] = Listeners()
        """Told of each firing and each resolve, as it is read."""
        self.history = History(engine)
        self.silences, self._inhibitions = (
            Silences(tree.child(AlertKey.SILENCES), engine.now),
            Inhibitions(),
        )
        self.outboxes: dict[str, Outbox] = {}
        loaded = (self._stored.get(name, Firing) for name in list(self._stored.values))
        self.firing = {a.event.id: a for a in sorted(filter(None, loaded), key=lambda a: a.since)}
        self._held = {i: a for i, a in self.firing.items() if a.source.to and not a.told}
        self._reminders: dict[str, OrderedDict[str, float]] = defaultdict(OrderedDict)
        """By destination: when each alert last went there, by the monotonic clock, oldest first."""
        self._monotonic = asyncio.get_running_loop().time
        self.silences.review(engine.now())
        for alert in self.firing.values():
            self._inhibitions.count(alert, 1)
        for when, name, destination in sorted(
            (when, name, to)
            for name, alert in self.firing.items()
            for to, when in alert.told.items()
        ):
            self._expect_reminder(destination, name, max(engine.now() - when, 0))
        for name in list(tree.child(AlertKey.OUTBOXES).children):
            self.outbox(bytes.fromhex(name).decode())

    @property
    def offset(self) -> int:
        return self._stream.first_from(self._tree.get(AlertKey.OFFSET, int) or 0)

    @property
    def orders(self) -> list[_Order]:
        """Each retirement waits until the events before it have been read."""
        return self._tree.get(AlertKey.RETIREMENTS, list[_Order]) or []

    @property
    def has_caught_up(self) -> bool:
        return self.offset == self._stream.head.size and not self.orders

    def outbox(self, destination: str) -> Outbox:
        if destination not in self.outboxes:
            name, _, url = destination.partition("\n")
            self.outboxes[destination] = Outbox(
                self._engine,
                self._tree.child(AlertKey.OUTBOXES).child(destination.encode().hex()),
                _webhook(url) if url else self.channels.get(name),
                self._tasks,
                partial(self._sent, name),
            )
        return self.outboxes[destination]

    def _sent(self, channel: str, notice: Notice) -> None:
        if not (notice.is_reminder and getattr(self.channels.get(channel), "must_remind", False)):
            what = "reminder" if notice.is_reminder else notice.event.state
            self.history.note("sent", notice.event, notice.document, channel=channel, note=what)

    def retire(self, which: Retirement) -> None:
        self._tree.set(AlertKey.RETIREMENTS, [*self.orders, (self._stream.head.size, which)])
        self._condition.notify_all()

    def notify(self, event: dict[str, Any], document: str, destinations: Sequence[str]) -> None:
        made, now = msgspec.json.decode(msgspec.json.encode(event), type=Event), self._engine.now()
        self.history.note("notice", made, document)
        for destination in destinations:
            self.outbox(destination).add(Notice(made.id, made, document, now, now))

    def publish(self, events: Iterable[tuple[Event, Source]]) -> None:
        """Add to the stream those that no stage has made."""
        records = [
            (msgspec.json.decode(msgspec.json.encode(event)), msgspec.json.encode(source).decode())
            for event, source in events
        ]
        if records:
            table = tables.table_of(
                [event for event, _ in records], round(self._engine.now() * 1e6)
            )
            sources = pa.array([source for _, source in records])
            self._stream.append(EncodedBatch.of(table.append_column(SOURCE, sources)))

    def resolve(self, alerts: Iterable[Firing], why: str) -> None:
        now, ending = format_time(self._engine.now()), [a for a in alerts if not a.is_ending]
        for alert in ending:
            alert.is_ending = True
            self.save(alert)
        self.publish(
            (
                replace(a.event, state="resolved", time=now, message=f"{a.event.message} ({why})"),
                a.source,
            )
            for a in ending
        )

    def save(self, alert: Firing) -> None:
        self._stored.set(alert.event.id, alert)

    def muted_by(self, alert: Firing) -> str | None:
        return self.silences.reason(alert) or self._inhibitions.reason(alert)

    async def run_loop(self) -> NoReturn:
        self._stream.conditions.add(self._condition)
        clock = self._tasks.create_task(self._keep_time())
        try:
            while True:
                await self._condition.wait_for(lambda: not self.has_caught_up, Scope())
                await self._advance()
        finally:
            clock.cancel()

    async def close(self) -> None:
        await asyncio.gather(*(outbox.close(_CLOSE_S) for outbox in self.outboxes.values()))

    async def _advance(self) -> None:
        offset, orders = self.offset, self.orders
        if due := [which for at, which in orders if at <= offset]:
            self._tree.set(AlertKey.RETIREMENTS, orders[len(due) :])
            return self.resolve(_retired(self.firing.values(), due), "its rule has ended")
        # Nothing is sent before all that is there has been read, as an inhibitor may come last.
        stop, fresh = orders[0][0] if orders else self._stream.head.size, dict[str, Firing]()
        while (offset := self.offset) < stop:
            table = await self._stream.read(offset, min(stop - offset, _EVENTS_AT_ONCE))
            for event, source in await self._engine.work_on(table.nbytes, _decoded, table):
                self.events.notify(event)
                if event.state == "firing":
                    fresh[event.id] = self._begin(event, source)
                elif alert := self.firing.pop(event.id, None):
                    if fresh.pop(event.id, None):
                        self._introduce(alert)
                    self._end(alert, event)
                    self._has_freed |= bool(alert.source.inhibits)
            self._tree.set(AlertKey.OFFSET, offset + table.num_rows)
        for count, alert in enumerate(fresh.values(), 1):
            self._introduce(alert)
            if count % _EVENTS_AT_ONCE == 0:
                await asyncio.sleep(0)
        return None

    def _begin(self, event: Event, source: Source) -> Firing:
        self.history.note("fired", event, source.document)
        self.firing[event.id] = alert = Firing(event, source, self._engine.now())
        self._inhibitions.count(alert, 1)
        self.save(alert)
        return alert

    def _introduce(self, alert: Firing) -> None:
        if alert.source.to and (reason := self._offer(alert)):
            self.history.note("held", alert.event, alert.source.document, note=reason)

    def _offer(self, alert: Firing) -> str | None:
        """Send it, or say why it is held."""
        if reason := self.muted_by(alert):
            self._held[alert.event.id] = alert
            return reason
        self._held.pop(alert.event.id, None)
        for destination in alert.source.to:
            self._tell(alert, destination)
        return None

    def _tell(self, alert: Firing, destination: str) -> None:
        event, now, again = alert.event, self._engine.now(), destination in alert.told
        name = f"{event.id}-{round(now * 1000) if again else 'firing'}"
        self.outbox(destination).add(
            Notice(name, event, alert.source.document, now, alert.since, alert.run, again)
        )
        alert.told[destination] = now
        self._expect_reminder(destination, event.id, 0)
        self.save(alert)

    def _expect_reminder(self, destination: str, alert: str, told_ago_s: float) -> None:
        if (channel := self.channels.get(destination)) and channel.remind_s:
            self._reminders[destination][alert] = self._monotonic() - told_ago_s

    def _end(self, alert: Firing, event: Event) -> None:
        first, document = alert.event, alert.source.document
        self._stored.drop(event.id)
        self._held.pop(event.id, None)
        self._inhibitions.count(alert, -1)
        self.history.note("resolved", event, document)
        # The rule may have been edited since, and receivers know the alert as it was.
        event = replace(event, name=first.name, severity=first.severity, key=first.key)
        for destination in alert.told:
            self._reminders.get(destination, OrderedDict()).pop(event.id, None)
            notice = Notice(
                f"{event.id}-resolved", event, document, self._engine.now(), alert.since, alert.run
            )
            self.outbox(destination).add(notice)

    def discard(self, destination: str) -> int:
        """Give up on what waits for it. An alert that it has not heard of gets no resolve there."""
        for notice, is_unsure in (notices := self.outbox(destination).discard()):
            channel = channel_name(destination)
            self.history.note("discarded", notice.event, notice.document, channel=channel)
            if not (notice.is_reminder or is_unsure) and (
                alert := self.firing.get(notice.event.id)
            ):
                del alert.told[destination]
                alert.source = replace(alert.source, to=tuple(alert.told))
                self._reminders.get(destination, OrderedDict()).pop(notice.event.id, None)
                self.save(alert)
        return len(notices)

    def hurry(self) -> None:
        self.review()
        for outbox in self.outboxes.values():
            outbox.hurry()

    def review(self) -> None:
        """Send what is no longer muted."""
        self._has_freed = False
        self.silences.review(self._engine.now())
        for alert in list(self._held.values()):
            self._offer(alert)

    async def _keep_time(self) -> NoReturn:
        self.review()
        while True:
            await asyncio.sleep(_TICK_S)
            if self.silences.is_stale(self._engine.now()) or self._has_freed:
                self.review()
            now = self._monotonic()
            for destination, last in self._reminders.items():
                channel = self.channels[destination]
                before = now - channel.remind_s
                for name, _ in list(takewhile(lambda pair: pair[1] <= before, last.items())):  # noqa: B023
                    del last[name]
                    alert = self.firing[name]
                    if channel.must_remind or not (alert.acknowledged or self.muted_by(alert)):
                        self._tell(alert, destination)
                    else:
                        last[name] = now


def channel_name(destination: str) -> str:
    return destination.partition("\n")[0]


def _webhook(url: str) -> "Channel | None":
    from headrace_services.alerting.channels import open_channel  # It imports aiohttp.

    try:
        return open_channel(ChannelConfig(url, "webhook"), Path())
    except InvalidError:
        return None


_source = lru_cache(1024)(msgspec.json.Decoder(Source).decode)


def _decoded(table: Table) -> list[tuple[Event, Source]]:
    """Rows that a pipeline has merely written to the stream are no alerts."""
    if SOURCE not in table.column_names:
        return []
    table = table.filter(table[SOURCE].is_valid()) if table[SOURCE].null_count else table
    lines = jsonrows.json_lines(table).split(b"\n")[:-1]
    decode = msgspec.json.Decoder(Event).decode
    return list(zip(map(decode, lines), map(_source, table[SOURCE].to_pylist()), strict=True))


def _retired(alerts: Iterable[Firing], orders: list[Retirement]) -> Iterable[Firing]:
    ended = {order.run for order in orders if order.activities is None}
    edits = [order for order in orders if order.activities is not None]
    for alert in alerts:
        run, source = alert.event.run, alert.source
        if (run in ended and not source.heritable) or any(
            source.activity in (edit.activities or ())
            and source.document == edit.document
            and (source.heritable or edit.run in ("", run))
            for edit in edits
        ):
            yield alert
