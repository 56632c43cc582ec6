"""The notices for one destination, from when they are stored until it has taken them.

A subject's notices go in order, and subjects take turns. Nothing is dropped: a subject whose message
fails waits longer each time, and so does the whole channel where it is that which fails.
"""

import asyncio
import itertools
import random
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Iterator
from typing import TYPE_CHECKING

from headrace_broker.faults import FailedError
from headrace_engine.engine import Engine
from headrace_engine.place import Place
from headrace_services.alerts.records import Notice

if TYPE_CHECKING:
    from headrace_services.alerts.channels import Channel

_REST_MAX_S, _RETRY_MAX_S, _RETRY_AFTER_MAX_S = 30.0, 300.0, 3600.0
_FAILURES_TO_REST = 10
_WRITE_OFF_S = 0.05
"""In a storm, what is delivered within this long shares a commit."""
_FREE_MESSAGES, _HOLD_FIRST_S, _HOLD_MAX_S, _CALM_S = 4, 60.0, 900.0, 300.0
"""After that many messages about one subject, each next one is held for longer, until it has been calm."""


class _Subject:
    __slots__ = ("epoch", "failures", "name", "notices", "timer")

    def __init__(self, name: Hashable) -> None:
        self.name, self.failures = name, 0
        self.epoch = 0
        """How many syncs had begun when it last changed."""
        self.timer: asyncio.TimerHandle | None = None
        self.notices: deque[tuple[str, Notice]] = deque()


class Outbox:
    def __init__(
        self,
        engine: Engine,
        place: Place,
        channel: "Channel | None",
        tasks: asyncio.TaskGroup,
        on_sent: Callable[[Notice], None],
    ) -> None:
        """Without a channel, which the operator has removed, its notices only wait."""
        self._engine, self._place, self.channel = engine, place, channel
        self._tasks, self._on_sent = tasks, on_sent
        self._loop = asyncio.get_running_loop()
        self._subjects: dict[Hashable, _Subject] = {}
        self._ready: OrderedDict[Hashable, deque[_Subject]] = OrderedDict()
        """By group: the subjects that are neither being sent nor held."""
        self._recent: OrderedDict[Hashable, tuple[int, float]] = OrderedDict()
        self._delivered: list[tuple[str, Notice]] = []
        self._epoch = self._synced = 0
        self._lanes: set[asyncio.Task[None]] = set()
        self._next_at, self._failures, self._is_open, self._is_hurried = 0.0, 0, True, False
        self.sent, self.trouble = 0, "" if channel else "headrace.toml no longer has it"
        self.failing_since: float | None = None if channel else engine.now()
        keys = sorted(place.values)
        self._numbers = itertools.count(int(keys[-1], 16) + 1 if keys else 0)
        for key, notice in [(key, place.get(key, Notice)) for key in keys]:
            assert notice
            self._queue(key, notice)

    def __len__(self) -> int:
        return len(self._place.values)

    def __iter__(self) -> Iterator[Notice]:
        """Oldest first."""
        return iter(self._place.values.values())

    def add(self, notice: Notice) -> None:
        if not (notice.is_reminder and notice.subject in self._subjects):
            self._place.set(key := f"{next(self._numbers):012x}", notice)
            self._queue(key, notice)

    def discard(self) -> list[Notice]:
        self._write_off()
        notices = list(self)
        for key in list(self._place.values):
            self._place.drop(key)
        for subject in self._subjects.values():
            subject.notices.clear()
        self._subjects.clear()
        self._ready.clear()
        self.trouble, self.failing_since = "", None
        return notices

    def hurry(self) -> None:
        """No more will come, so there is nothing to gain by holding a subject that keeps changing."""
        self._is_hurried = True
        self._recent.clear()
        for subject in self._subjects.values():
            if subject.timer and not subject.failures:
                subject.timer.cancel()
                self._release(subject)

    async def close(self, limit_s: float) -> None:
        """Messages under way get that long to finish."""
        self._is_open = False
        if self._lanes:
            await asyncio.wait(self._lanes, timeout=limit_s)
        for lane in self._lanes:
            lane.cancel()
        self._write_off()
        if self.channel:
            self.channel.close()

    def _queue(self, key: str, notice: Notice) -> None:
        if is_new := (name := notice.subject) not in self._subjects:
            self._subjects[name] = _Subject(name)
        (subject := self._subjects[name]).notices.append((key, notice))
        subject.epoch = self._epoch
        if is_new:
            self._schedule(subject)

    def _schedule(self, subject: _Subject, wait_s: float = 0.0) -> None:
        if subject.name in self._recent:
            wait_s = max(wait_s, self._recent[subject.name][1] - self._loop.time())
        if wait_s > 0:
            subject.timer = self._loop.call_later(wait_s, self._release, subject)
        else:
            self._release(subject)

    def _release(self, subject: _Subject) -> None:
        subject.timer = None
        if not ((channel := self.channel) and subject.notices and self._is_open):
            return
        first = subject.notices[0][1]
        group = tuple(first.event.label(name, first.document) for name in channel.group_by)
        if not (self._ready or self._lanes):
            self._next_at = max(self._next_at, self._loop.time() + channel.wait_s)
        self._ready.setdefault(group, deque()).append(subject)
        self._staff(channel)

    def _staff(self, channel: "Channel") -> None:
        if self._ready and len(self._lanes) < (1 if self._is_down else channel.concurrency):
            self._lanes.add(self._tasks.create_task(self._lane(channel)))

    @property
    def _is_down(self) -> bool:
        return self._failures >= _FAILURES_TO_REST

    async def _lane(self, channel: "Channel") -> None:
        try:
            while self._ready and self._is_open and not (self._is_down and len(self._lanes) > 1):
                if (wait_s := self._next_at - self._loop.time()) > 0:
                    await asyncio.sleep(min(wait_s, 0.5))
                    continue
                self._next_at = self._loop.time() + channel.every_s
                taken = self._take(channel)
                self._staff(channel)
                await self._deliver(channel, taken)
        finally:
            self._lanes.discard(asyncio.current_task())

    def _take(self, channel: "Channel") -> dict[_Subject, list[Notice]]:
        group, waiting = self._ready.popitem(last=False)
        taken, room = dict[_Subject, list[Notice]](), channel.room
        while waiting and room > 0:
            pending = waiting[0].notices
            notices = [notice for _, notice in pending] if channel.merges else [pending[0][1]]
            if (room := room - channel.weight(notices)) < 0 and taken:
                break
            taken[waiting.popleft()] = notices
        if waiting:
            self._ready[group] = waiting
        return taken

    async def _sync(self) -> None:
        """A notice goes out once it is durable. So must the delivery of the one before it be, or a
        crash could repeat a firing after its resolve."""
        self._write_off()
        self._epoch = epoch = self._epoch + 1
        await self._engine.journal.durable()
        self._synced = max(self._synced, epoch)

    def _write_off(self) -> None:
        delivered, self._delivered = self._delivered, []
        for key, notice in delivered:
            self._place.drop(key)
            self._on_sent(notice)

    async def _deliver(self, channel: "Channel", taken: dict[_Subject, list[Notice]]) -> None:
        if any(subject.epoch >= self._synced for subject in taken):
            await self._sync()
        try:
            await channel.send(list(taken.values()))
        except FailedError as error:
            return self._failed(channel, list(taken), error)
        self._failures, self.trouble, self.failing_since = 0, "", None
        for subject, notices in taken.items():
            if not subject.notices:
                continue  # They have been discarded meanwhile.
            if not self._delivered:
                self._loop.call_later(_WRITE_OFF_S * bool(self._ready), self._write_off)
            self._delivered += [subject.notices.popleft() for _ in notices]
            subject.epoch = self._epoch
            self.sent, subject.failures = self.sent + len(notices), 0
            if channel.merges and not self._is_hurried:
                self._damp(subject.name)
            if subject.notices:
                self._schedule(subject)
            else:
                del self._subjects[subject.name]
        return None

    def _damp(self, name: Hashable) -> None:
        now = self._loop.time()
        count, until = self._recent.pop(name, (0, now))
        count = count + 1 if now - until < _CALM_S else 1
        hold_s = _doubled(_HOLD_FIRST_S, count - _FREE_MESSAGES, _HOLD_MAX_S)
        self._recent[name] = count, now + hold_s * (count >= _FREE_MESSAGES)
        while next(iter(self._recent.values()))[1] + _CALM_S < now:
            self._recent.popitem(last=False)

    def _failed(self, channel: "Channel", subjects: list[_Subject], error: FailedError) -> None:
        now, wait_s = self._loop.time(), 0.0
        self.trouble = error.fault.message
        self.failing_since = self.failing_since or self._engine.now()
        # Those that were under way together count as one.
        self._failures += now >= self._next_at or channel.concurrency == 1
        rest_s = min(error.retry_after_s, _RETRY_AFTER_MAX_S)
        if error.fault.kind in ("unavailable", "denied") or self._is_down:
            rest_s = max(rest_s, _doubled(channel.backoff_s, self._failures - 1, _REST_MAX_S))
        self._next_at = max(self._next_at, now + rest_s)
        for subject in subjects:
            if not rest_s or error.fault.kind == "rejected":
                wait_s = _doubled(channel.backoff_s, subject.failures, _RETRY_MAX_S)
            subject.failures += 1
            self._schedule(subject, wait_s * random.uniform(1, 1.25))


def _doubled(first_s: float, times: int, most_s: float) -> float:
    return min(first_s * 2.0 ** min(times, 30), most_s)
