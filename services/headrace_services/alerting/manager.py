"""The alert manager: it consumes the stream `alerts`, and decides what is sent where.

A firing event makes a `Firing` record. Unless a silence or an inhibition mutes the alert, a notice
goes into the outbox of each of its destinations. A muted alert is held, and is offered again when a
silence or an inhibitor ends. A resolve goes only to the destinations that were sent the firing. A
timer sends reminders of alerts that are still firing.

The manager's offset in the stream is committed together with the records and notices that follow
from the events before it, so each event makes its notices exactly once. When the manager itself
resolves an alert, it does so by writing an event to the stream too, so the stream tells of every
firing and every resolve.
"""

import asyncio
from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NoReturn

import msgspec
import pyarrow as pa
from msgspec.structs import replace

from headrace_dscl import decimals
from headrace_dscl.errors import InvalidError
from headrace_dscl.values import format_time
from headrace_engine.engine import Engine
from headrace_engine.listeners import Listeners
from headrace_engine.log.batches import EncodedBatch
from headrace_engine.rows import event_json, tables
from headrace_engine.rows.tables import Table
from headrace_engine.stages import ALERTS
from headrace_engine.storage.keys import AlertKey
from headrace_engine.storage.state_tree import StateTree
from headrace_engine.tasks import Condition, Scope, task_group
from headrace_engine.workflow.alerting import Retirement
from headrace_services.alerting.channels import Channel, open_channel
from headrace_services.alerting.config import ChannelConfig
from headrace_services.alerting.events import SOURCE
from headrace_services.alerting.history import History
from headrace_services.alerting.muting import Inhibitions, Silences
from headrace_services.alerting.outbox import Discarded, Outbox
from headrace_services.alerting.records import Event, Firing, Notice
from headrace_services.alerting.rule import Source

_EVENTS_AT_ONCE = 1000
_UNSYNCED_BYTES_MAX = 8 * 2**20
"""After so many bytes of events it waits for the disk, or their notices would pile up in the journal."""
_TICK_S = 0.5
_CLOSE_S = 2.0
_PendingRetirement = tuple[int, Retirement]
"""The stream's size when the retirement was asked for, and the retirement."""


class AlertManager:
    """Tracks which alerts are firing, and fills the outboxes of their destinations.

    A destination is a channel's name, followed by a newline and a URL if a document gives the URL.
    """

    def __init__(
        self,
        engine: Engine,
        tree: StateTree,
        channels: Mapping[str, Channel],
        tasks: asyncio.TaskGroup,
    ) -> None:
        self.channels = channels
        self.events: Listeners[Event] = Listeners()
        """Told of each firing and each resolve, as it is read."""
        self.history = History(engine)
        self.silences = Silences(tree.child(AlertKey.SILENCES), engine.now)
        self.outboxes: dict[str, Outbox] = {}
        """By destination."""
        self.firing: dict[str, Firing] = {}
        """By id, oldest first."""

        self._engine = engine
        self._tree = tree
        self._tasks = tasks
        self._stream = engine.log[ALERTS]
        self._stored_alerts = tree.child(AlertKey.FIRING)
        self._has_work = Condition()
        self._monotonic = asyncio.get_running_loop().time
        self._inhibitions = Inhibitions()
        self._has_inhibitor_ended = False
        self._unsynced_bytes = 0
        self._held: dict[str, Firing] = {}
        """The firing alerts that have not been sent, because they were muted."""
        self._last_sent: dict[str, OrderedDict[str, float]] = defaultdict(OrderedDict)
        """For each channel that wants reminders: when each alert was last queued for it, by the
        monotonic clock, oldest first."""
        self._restore()

    def _restore(self) -> None:
        """Load the firing alerts and the outboxes, and rebuild what is kept only in memory."""
        now = self._engine.now()
        self.silences.review(now)
        stored = [self._stored_alerts.get(key, Firing) for key in list(self._stored_alerts.values)]
        sendings = []
        for alert in sorted(filter(None, stored), key=lambda alert: alert.since):
            alert_id = alert.event.id
            self.firing[alert_id] = alert
            self._inhibitions.count(alert, 1)
            if alert.source.to and not alert.sent_to:
                self._held[alert_id] = alert
            for destination, sent_at in alert.sent_to.items():
                sendings.append((sent_at, alert_id, destination))
        for sent_at, alert_id, destination in sorted(sendings):
            self._schedule_reminder(destination, alert_id, max(now - sent_at, 0))
        for key in list(self._tree.child(AlertKey.OUTBOXES).children):
            self.outbox(bytes.fromhex(key).decode())

    @property
    def offset(self) -> int:
        """The offset of the next event to read from the stream."""
        return self._stream.first_from(self._tree.get(AlertKey.OFFSET, int) or 0)

    @property
    def pending_retirements(self) -> list[_PendingRetirement]:
        """The retirements that wait until the events before them have been read, oldest first."""
        return self._tree.get(AlertKey.RETIREMENTS, list[_PendingRetirement]) or []

    @property
    def has_caught_up(self) -> bool:
        return self.offset == self._stream.head.end_offset and not self.pending_retirements

    def outbox(self, destination: str) -> Outbox:
        """Return a destination's outbox, which is made when it is first needed."""
        if destination not in self.outboxes:
            name, _, url = destination.partition("\n")
            self.outboxes[destination] = Outbox(
                self._engine,
                self._tree.child(AlertKey.OUTBOXES).child(destination.encode().hex()),
                _webhook(url) if url else self.channels.get(name),
                self._tasks,
                partial(self._record_delivery, name),
            )
        return self.outboxes[destination]

    def _record_delivery(self, name: str, notice: Notice) -> None:
        channel = self.channels.get(name)
        if notice.is_reminder and channel and channel.must_remind:
            return  # These come every minute, and would swamp the history.
        what = "reminder" if notice.is_reminder else notice.event.state
        self.history.note("sent", notice.event, notice.document, channel=name, note=what)

    def retire(self, which: Retirement) -> None:
        """Resolve the alerts of rules that have ended, once their events so far have been read."""
        self._tree.set(
            AlertKey.RETIREMENTS, [*self.pending_retirements, (self._stream.head.end_offset, which)]
        )
        self._has_work.notify_all()

    def notify(self, event: dict[str, Any], document: str, destinations: Sequence[str]) -> None:
        """Queue a one-off message, such as that of a `<notify>`. Nothing mutes such a message."""
        decoded = msgspec.json.decode(decimals.encode(event), type=Event)
        now = self._engine.now()
        self.history.note("notice", decoded, document)
        for destination in destinations:
            self.outbox(destination).add(Notice(decoded.id, decoded, document, now, now))

    def publish(self, events: Iterable[tuple[Event, Source]]) -> None:
        """Append events that no stage has made, such as Headrace's own alerts, to the stream."""
        records = []
        sources = []
        for event, source in events:
            records.append(_decode_exactly(decimals.encode(event)))
            sources.append(msgspec.json.encode(source).decode())
        if records:
            table = tables.table_of(records, round(self._engine.now() * 1e6))
            self._stream.append(EncodedBatch.of(table.append_column(SOURCE, pa.array(sources))))

    def resolve(self, alerts: Iterable[Firing], why: str) -> None:
        """Publish a resolve for each of these alerts that has none yet, with `why` in its message."""
        now = format_time(self._engine.now())
        resolves = []
        for alert in alerts:
            if alert.is_ending:
                continue
            alert.is_ending = True
            self.save(alert)
            message = f"{alert.event.message} ({why})"
            event = replace(alert.event, state="resolved", time=now, message=message)
            resolves.append((event, alert.source))
        self.publish(resolves)

    def save(self, alert: Firing) -> None:
        """Store a firing alert that has changed."""
        self._stored_alerts.set(alert.event.id, alert)

    def muted_by(self, alert: Firing) -> str | None:
        """Return words that name the silence or the alert that mutes this alert, or None."""
        return self.silences.reason(alert) or self._inhibitions.reason(alert)

    async def run_loop(self) -> NoReturn:
        """Consume the stream, and run the timer, until cancelled or either fails."""
        self._stream.conditions.add(self._has_work)
        async with task_group() as tasks:
            tasks.create_task(self._run_timer())
            while True:
                await self._has_work.wait_for(lambda: not self.has_caught_up, Scope())
                await self._advance()

    async def close(self) -> None:
        await asyncio.gather(*(outbox.close(_CLOSE_S) for outbox in self.outboxes.values()))

    async def _advance(self) -> None:
        """Apply the retirements that are due, or else read up to the next, or to the stream's end."""
        pending = self.pending_retirements
        offset = self.offset
        due = [retirement for due_at, retirement in pending if due_at <= offset]
        if due:
            self._tree.set(AlertKey.RETIREMENTS, pending[len(due) :])
            self.resolve(_retired(self.firing.values(), due), "its rule has ended")
        elif pending:
            due_at, _ = pending[0]
            await self._read_until(due_at)
        else:
            await self._read_until(self._stream.head.end_offset)

    async def _read_until(self, stop: int) -> None:
        # New alerts are routed only when all has been read, as their inhibitor may come last.
        unrouted: dict[str, Firing] = {}
        try:
            while (offset := self.offset) < stop:
                table = await self._stream.read(offset, min(stop - offset, _EVENTS_AT_ONCE))
                size_bytes = table.get_total_buffer_size()
                for event, source in await self._engine.work_on(size_bytes, _decode_events, table):
                    self.events.notify(event)
                    if event.state == "firing":
                        unrouted[event.id] = self._on_firing(event, source)
                    elif alert := self.firing.pop(event.id, None):
                        if unrouted.pop(event.id, None):
                            self._route(alert)
                        self._on_resolve(alert, event)
                self._tree.set(AlertKey.OFFSET, offset + table.num_rows)
                self._unsynced_bytes += table.nbytes
                if self._unsynced_bytes > _UNSYNCED_BYTES_MAX:
                    self._unsynced_bytes = 0
                    await self._engine.journal.durable()
        except Exception:
            self._held |= unrouted  # The loop reviews these when it is started again.
            raise
        for count, alert in enumerate(unrouted.values(), 1):
            self._route(alert)
            if count % _EVENTS_AT_ONCE == 0:
                await asyncio.sleep(0)

    def _on_firing(self, event: Event, source: Source) -> Firing:
        self.history.note("fired", event, source.document)
        alert = Firing(event, source, self._engine.now())
        self.firing[event.id] = alert
        self._inhibitions.count(alert, 1)
        self.save(alert)
        return alert

    def _on_resolve(self, alert: Firing, event: Event) -> None:
        document = alert.source.document
        self._stored_alerts.drop(event.id)
        self._held.pop(event.id, None)
        self._inhibitions.count(alert, -1)
        if alert.source.inhibits:
            self._has_inhibitor_ended = True
        self.history.note("resolved", event, document)
        # The rule may have been edited since, and receivers know the alert as it was.
        fired = alert.event
        event = replace(event, name=fired.name, severity=fired.severity, key=fired.key)
        for destination in alert.sent_to:
            self._cancel_reminder(destination, event.id)
            notice = Notice(
                f"{event.id}-resolved", event, document, self._engine.now(), alert.since, alert.run
            )
            self.outbox(destination).add(notice)

    def _route(self, alert: Firing) -> None:
        """Send a new alert, or note in the history why it is held."""
        if not alert.source.to:
            return
        if reason := self._send_or_hold(alert):
            self.history.note("held", alert.event, alert.source.document, note=reason)

    def _send_or_hold(self, alert: Firing) -> str | None:
        """Send an alert to all its destinations, or hold it and return what mutes it."""
        if reason := self.muted_by(alert):
            self._held[alert.event.id] = alert
            return reason
        self._held.pop(alert.event.id, None)
        for destination in alert.source.to:
            self._send(alert, destination)
        return None

    def _send(self, alert: Firing, destination: str) -> None:
        """Queue the firing for a destination, or a reminder if the destination has had that."""
        event = alert.event
        now = self._engine.now()
        is_reminder = destination in alert.sent_to
        notice_id = f"{event.id}-{round(now * 1000) if is_reminder else 'firing'}"
        notice = Notice(
            notice_id, event, alert.source.document, now, alert.since, alert.run, is_reminder
        )
        self.outbox(destination).add(notice)
        alert.sent_to[destination] = now
        self._schedule_reminder(destination, event.id, 0)
        self.save(alert)

    def _schedule_reminder(self, destination: str, alert_id: str, sent_ago_s: float) -> None:
        channel = self.channels.get(destination)
        if channel and channel.remind_s:
            self._last_sent[destination][alert_id] = self._monotonic() - sent_ago_s

    def _cancel_reminder(self, destination: str, alert_id: str) -> None:
        if destination in self._last_sent:
            self._last_sent[destination].pop(alert_id, None)

    async def discard(self, destination: str) -> int:
        """Delete a destination's undelivered notices, and return how many there were.

        If the destination cannot have heard of an alert, it will get no resolve for that alert.
        """
        count = 0
        async for discarded in self.outbox(destination).discard():
            self._note_discarded(destination, discarded)
            count += len(discarded)
        return count

    def _note_discarded(self, destination: str, discarded: list[Discarded]) -> None:
        channel = channel_name(destination)
        for notice, may_have_arrived in discarded:
            self.history.note("discarded", notice.event, notice.document, channel=channel)
            alert = self.firing.get(notice.event.id)
            if alert and not (notice.is_reminder or may_have_arrived):
                del alert.sent_to[destination]
                alert.source = replace(alert.source, to=tuple(alert.sent_to))
                self._cancel_reminder(destination, notice.event.id)
                self.save(alert)

    def hurry(self) -> None:
        """Send now all that can be sent, because no more events will come."""
        self.review()
        for outbox in self.outboxes.values():
            outbox.hurry()

    def review(self) -> None:
        """Update which silences are active, and send the held alerts that are no longer muted."""
        self._has_inhibitor_ended = False
        self.silences.review(self._engine.now())
        for alert in list(self._held.values()):
            self._send_or_hold(alert)

    async def _run_timer(self) -> NoReturn:
        self.review()
        while True:
            await asyncio.sleep(_TICK_S)
            if self.silences.is_stale(self._engine.now()) or self._has_inhibitor_ended:
                self.review()
            for destination in self._last_sent:
                self._send_reminders(destination)

    def _send_reminders(self, destination: str) -> None:
        channel = self.channels[destination]
        last_sent = self._last_sent[destination]
        now = self._monotonic()
        due = []
        for alert_id, sent_at in last_sent.items():
            if sent_at > now - channel.remind_s:
                break
            due.append(alert_id)
        for alert_id in due:
            del last_sent[alert_id]  # It is added again at the end, which keeps the order.
            alert = self.firing[alert_id]
            if channel.must_remind or not (alert.acknowledged or self.muted_by(alert)):
                self._send(alert, destination)
            else:
                last_sent[alert_id] = now


def channel_name(destination: str) -> str:
    """Return a destination without its URL, which may be a secret."""
    return destination.partition("\n")[0]


def _webhook(url: str) -> Channel | None:
    """Return a channel for a URL that a document gives, or None if the URL cannot be used."""
    try:
        return open_channel(ChannelConfig(url, "webhook"), Path())
    except InvalidError:
        return None


_decode_exactly = msgspec.json.Decoder(float_hook=decimals.from_json).decode
_decode_source = lru_cache(1024)(msgspec.json.Decoder(Source).decode)


def _decode_events(table: Table) -> list[tuple[Event, Source]]:
    """Decode the rows that have a source. Those that a pipeline has merely written are no alerts."""
    if SOURCE not in table.column_names:
        return []
    if table[SOURCE].null_count:
        table = table.filter(table[SOURCE].is_valid())
    lines = event_json.json_lines(table).split(b"\n")[:-1]
    events = map(msgspec.json.Decoder(Event, float_hook=decimals.from_json).decode, lines)
    sources = map(_decode_source, table[SOURCE].to_pylist())
    return list(zip(events, sources, strict=True))


def _retired(alerts: Iterable[Firing], retirements: list[Retirement]) -> list[Firing]:
    """Return the alerts whose run has ended, or whose rule has been removed from its document."""
    ended_runs = {each.run for each in retirements if each.activities is None}
    edits = [each for each in retirements if each.activities is not None]
    return [
        alert
        for alert in alerts
        if (alert.event.run in ended_runs and not alert.source.heritable)
        or any(_removes_rule(edit, alert) for edit in edits)
    ]


def _removes_rule(edit: Retirement, alert: Firing) -> bool:
    source = alert.source
    if source.document != edit.document or source.activity not in (edit.activities or ()):
        return False
    return source.heritable or edit.run in ("", alert.event.run)
