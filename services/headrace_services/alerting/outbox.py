"""The notices for one destination, from when they are stored until it has taken them.

A subject's notices go in order, and subjects take turns. Nothing is dropped: a subject whose message
fails waits longer each time, and so does the whole channel where it is that which fails.
"""

import asyncio
import itertools
import random
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Iterator
from http import HTTPStatus
from typing import TYPE_CHECKING

from headrace_broker.faults import FailedError, failed
from headrace_engine.engine import Engine
from headrace_engine.storage.state_tree import StateTree
from headrace_services.alerting.records import Notice

if TYPE_CHECKING:
    from headrace_services.alerting.channels import Channel

_REST_MAX_S, _RETRY_MAX_S, _RETRY_AFTER_MAX_S = 30.0, 300.0, 3600.0
_FAILURES_TO_REST, _LOOK_S = 10, 0.25
_WRITE_OFF_S = 0.05
"""In a storm, what is delivered within this long shares a commit."""
_FREE_MESSAGES, _HOLD_FIRST_S, _HOLD_MAX_S, _CALM_S = 4, 60.0, 900.0, 300.0
"""After that many messages about one subject, each next one is held for longer, until it has been calm."""


class _Subject:
    __slots__ = ("epoch", "failures", "is_unsure", "name", "notices", "timer")

    def __init__(self, name: Hashable) -> None:
        self.name, self.failures = name, 0
        self.is_unsure = False
        """A message about it has gone out, and has had no answer."""
        self.epoch = 0
        """How many syncs had begun when it last changed."""
        self.timer: asyncio.TimerHandle | None = None
        self.notices: deque[tuple[str, Notice]] = deque()


class Outbox:
    def __init__(
        self,
        engine: Engine,
        tree: StateTree,
        channel: "Channel | None",
        tasks: asyncio.TaskGroup,
        on_sent: Callable[[Notice], None],
    ) -> None:
        """Without a channel, as when the operator has removed it, its notices only wait."""
        self._engine, self._tree, self.channel = engine, tree, channel
        self._tasks, self._on_sent = tasks, on_sent
        self._loop = asyncio.get_running_loop()
        self._subjects: dict[Hashable, _Subject] = {}
        self._ready: OrderedDict[Hashable, deque[_Subject]] = OrderedDict()
        """By group: the subjects that are neither being sent nor held."""
        self._refused: OrderedDict[Hashable, deque[_Subject]] = OrderedDict()
        """The same for those that have failed by themselves. They come last, and rest by themselves."""
        self._recent: OrderedDict[Hashable, tuple[int, float]] = OrderedDict()
        self._refusals, self._retry_at, self._rests_until = 0, 0.0, 0.0
        self._delivered: list[tuple[str, Notice]] = []
        self._epoch = self._synced = 0
        self._lanes: set[asyncio.Task[None]] = set()
        self._next_at, self._failures, self._is_open, self._is_hurried = 0.0, 0, True, False
        self._is_disabled = False
        """It has answered 410, which in Standard Webhooks asks for no more requests."""
        self.sent, self.trouble = 0, "" if channel else "it has no URL that can be used"
        self.failing_since: float | None = None if channel else engine.now()
        keys = sorted(tree.values)
        self._numbers = itertools.count(int(keys[-1], 16) + 1 if keys else 0)
        for key, notice in [(key, tree.get(key, Notice)) for key in keys]:
            assert notice
            self._queue(key, notice)

    def __len__(self) -> int:
        return len(self._tree.values)

    def __iter__(self) -> Iterator[Notice]:
        """Oldest first."""
        return iter(self._tree.values.values())

    def add(self, notice: Notice) -> None:
        if not (notice.is_reminder and notice.subject in self._subjects):
            self._tree.set(key := f"{next(self._numbers):012x}", notice)
            self._queue(key, notice)

    def discard(self) -> list[tuple[Notice, bool]]:
        """Gives each, and whether the other side may have it."""
        self._write_off()
        subjects = self._subjects.values()
        notices = [(notice, s.is_unsure) for s in subjects for _, notice in s.notices]
        for key in list(self._tree.values):
            self._tree.drop(key)
        for subject in self._subjects.values():
            subject.notices.clear()
        self._subjects.clear()
        self._ready.clear()
        self._refused.clear()
        self.trouble, self.failing_since = "", None
        self._is_disabled = False
        return notices

    def enable(self) -> None:
        """Try again, if a 410 has disabled it."""
        self._is_disabled = False
        if self.channel:
            self._staff(self.channel)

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
            await self.channel.close()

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
        (self._refused if subject.failures else self._ready).setdefault(group, deque()).append(
            subject
        )
        self._staff(channel)

    def _staff(self, channel: "Channel") -> None:
        if (self._ready or self._refused) and len(self._lanes) < self._width(channel):
            self._lanes.add(self._tasks.create_task(self._lane(channel)))

    def _width(self, channel: "Channel") -> int:
        if self._is_disabled:
            return 0
        failures = self._failures if self._ready else self._failures + self._refusals
        return 1 if failures >= _FAILURES_TO_REST else channel.concurrency

    async def _lane(self, channel: "Channel") -> None:
        try:
            while (
                (queues := self._ready or self._refused)
                and self._is_open
                and len(self._lanes) <= self._width(channel)
            ):
                due = self._next_at if self._ready else max(self._next_at, self._retry_at)
                if (wait_s := due - self._loop.time()) > 0:
                    await asyncio.sleep(min(wait_s, _LOOK_S))
                    continue
                self._next_at = self._loop.time() + channel.every_s
                taken = self._take(channel, queues)
                self._staff(channel)
                await self._deliver(channel, taken)
        finally:
            self._lanes.discard(asyncio.current_task())

    def _take(
        self, channel: "Channel", queues: OrderedDict[Hashable, deque[_Subject]]
    ) -> dict[_Subject, list[Notice]]:
        group, waiting = queues.popitem(last=False)
        taken, room = dict[_Subject, list[Notice]](), channel.room
        # Apprise does not say whether the service is down or refuses one line.
        is_probe = channel.merges and self._failures > _FAILURES_TO_REST
        while waiting and room > 0 and not (is_probe and taken):
            pending = waiting[0].notices
            notices = [notice for _, notice in pending] if channel.merges else [pending[0][1]]
            if (room := room - channel.weight(notices)) < 0 and taken:
                break
            taken[waiting.popleft()] = notices
        if waiting:
            queues[group] = waiting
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
            self._tree.drop(key)
            self._on_sent(notice)

    async def _deliver(self, channel: "Channel", taken: dict[_Subject, list[Notice]]) -> None:
        if any(subject.epoch >= self._synced for subject in taken):
            await self._sync()
        unsure = {subject for subject in taken if subject.is_unsure}
        for subject in taken:
            subject.is_unsure = True
        try:
            await channel.send(list(taken.values()))
        except FailedError as error:
            for subject in taken.keys() - unsure:
                subject.is_unsure = error.fault.unanswered or error.fault.kind == "timeout"
            return self._failed(channel, list(taken), error)
        except (
            Exception
        ) as error:  # It would end the server at each start. Its text may hold the URL.
            return self._failed(channel, list(taken), failed("error", type(error).__name__))
        self._failures = self._refusals = 0
        self._retry_at = 0.0
        if not self._is_disabled:
            self.trouble, self.failing_since = "", None
        for subject, notices in taken.items():
            if not subject.notices:
                continue  # They have been discarded meanwhile.
            if not self._delivered:
                self._loop.call_later(_WRITE_OFF_S * bool(self._ready), self._write_off)
            self._delivered += [subject.notices.popleft() for _ in notices]
            subject.epoch = self._epoch
            self.sent, subject.failures, subject.is_unsure = self.sent + len(notices), 0, False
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
        now = self._loop.time()
        if error.fault.status == HTTPStatus.GONE:
            self._is_disabled = True
            self.trouble = f"{error.fault.message}, so it is disabled until a test or a restart"
        elif not self._is_disabled:
            self.trouble = error.fault.message
        self.failing_since = self.failing_since or self._engine.now()
        rest_s = min(error.retry_after_s, _RETRY_AFTER_MAX_S)
        if is_down := error.fault.kind in ("unavailable", "denied"):
            self._failures += now >= self._rests_until  # Those under way together count as one.
            rest_s = max(rest_s, _doubled(channel.backoff_s, self._failures - 1, _REST_MAX_S))
            self._rests_until = now + rest_s
        elif (beyond := self._refusals - _FAILURES_TO_REST) >= 0:
            self._retry_at = now + _doubled(channel.backoff_s, beyond, _REST_MAX_S)
        self._refusals += not is_down
        self._next_at = max(self._next_at, now + rest_s)
        for subject in subjects:
            wait_s = _doubled(channel.backoff_s, subject.failures, _RETRY_MAX_S) * (not is_down)
            subject.failures += not is_down or (
                channel.merges and self._failures > _FAILURES_TO_REST + 1
            )
            self._schedule(subject, wait_s * random.uniform(1, 1.25))


def _doubled(first_s: float, times: int, most_s: float) -> float:
    return min(first_s * 2.0 ** min(times, 30), most_s)
