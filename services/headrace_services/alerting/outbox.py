"""The durable queue of notices for one destination, and the tasks that deliver them.

A notice is stored when it is added, and deleted only after the channel has delivered it, so
delivery is at least once. Notices are queued by subject (one key of one rule). A subject's notices
go in order, one message at a time, and subjects are served in rotation. At any moment a subject is

    ready       in `_ready`, or in `_retrying` if a message about it has failed
    in flight   taken by one of up to `concurrency` sender tasks
    delayed     waiting for its timer, after a failure or because it is flapping

Nothing is dropped. If the receiver is down or denies access, the whole channel backs off. If it
refuses a message, only that message's subjects do, and they yield to all others, so that one bad
notice blocks no other. After many failures in a row, one sender is left to probe the receiver.

A notice is sent only once it is durable, and once the delivery of its subject's previous notice is
too. Otherwise a crash could repeat a firing after its resolve. So a subject gets at most one message
for each commit, and one that changes more often than that falls behind, unless its channel merges.

Only `MEMORY_BYTES_MAX` of notices are in memory. Newer ones go to the backlog (`backlog.py`), and
are loaded as room comes free. If those in memory only wait, because they are refused or flapping,
they change places with the backlog now and then.
"""

import asyncio
import itertools
from collections import OrderedDict, deque
from collections.abc import AsyncIterator, Callable, Hashable, Iterator
from functools import partial
from http import HTTPStatus
from typing import NamedTuple

from headrace_broker.backoff import Backoff
from headrace_broker.faults import FailedError, failed
from headrace_engine.engine import Engine
from headrace_engine.storage.state_tree import StateTree
from headrace_services.alerting.backlog import Backlog
from headrace_services.alerting.channels import Channel
from headrace_services.alerting.flapping import FlapDamper
from headrace_services.alerting.records import Notice

MEMORY_BYTES_MAX = 16 * 2**20
_NOTICE_OVERHEAD_BYTES = 2048
"""What a notice and its subject take, beside their texts."""
_ROTATE_EVERY_S = 30.0

_CHANNEL_BACKOFF_MAX_S = 30.0
_SUBJECT_BACKOFF_MAX_S = 300.0
_SUBJECT_JITTER = (1.0, 1.25)
_RETRY_AFTER_MAX_S = 3600.0
_FAILURES_TO_PROBE = 10
"""After this many failures in a row, messages go one at a time."""
_POLL_S = 0.25
"""A waiting sender looks this often whether it may go on sooner."""
_FLUSH_DELAY_S = 0.05
"""In a storm, what is delivered within this long shares a commit."""


class _Subject:
    """The queued notices of one subject, and the state of their delivery."""

    __slots__ = ("failures", "may_have_arrived", "name", "notices", "syncs_before", "timer")

    def __init__(self, name: Hashable) -> None:
        self.name = name
        self.notices: deque[tuple[str, Notice]] = deque()
        """Oldest first, each with its key in the state tree."""
        self.failures = 0
        """How many messages in a row have failed in a way that may be this subject's fault."""
        self.may_have_arrived = False
        """Whether a message about this subject has gone out, and has had no answer."""
        self.syncs_before = 0
        """How many syncs had begun when the subject last changed. Only a later one covers that."""
        self.timer: asyncio.TimerHandle | None = None


_Queues = OrderedDict[Hashable, deque[_Subject]]
"""Subjects by the values of the channel's `group_by`. A message holds subjects of one group."""


class Discarded(NamedTuple):
    """A notice that was given up on."""

    notice: Notice
    may_have_arrived: bool


def _size_bytes(notice: Notice) -> int:
    return _NOTICE_OVERHEAD_BYTES + len(notice.event.row) + len(notice.event.message)


class Outbox:
    """Stores the notices for one destination, and sends them through its channel.

    If there is no channel, as when the operator has removed it, the notices only wait.
    """

    def __init__(
        self,
        engine: Engine,
        tree: StateTree,
        channel: Channel | None,
        tasks: asyncio.TaskGroup,
        on_sent: Callable[[Notice], None],
    ) -> None:
        self.channel = channel
        self.sent = 0
        """How many notices this process has delivered."""
        self.trouble = "" if channel else "it has no URL that can be used"
        """Why deliveries are failing, or empty."""
        self.failing_since: float | None = None if channel else engine.now()

        self._engine = engine
        self._tree = tree
        self._tasks = tasks
        self._on_sent = on_sent
        self._loop = asyncio.get_running_loop()
        self._is_open = True
        self._is_disabled = False
        """Whether the receiver has answered 410, which in Standard Webhooks asks for no more."""

        self._subjects: dict[Hashable, _Subject] = {}
        self._ready: _Queues = OrderedDict()
        self._retrying: _Queues = OrderedDict()
        self._in_flight: set[_Subject] = set()
        self._senders: set[asyncio.Task[None]] = set()
        self._damper = FlapDamper() if channel and channel.merges else None

        self._next_send_at = 0.0
        """No message goes before this. Like the other times here, it is by the event loop's clock."""
        self._next_retry_at = 0.0
        """No message from `_retrying` goes before this."""
        self._outages = 0
        """How often in a row the receiver has been down or has denied access."""
        self._outage_backoff_until = 0.0
        self._refusals = 0
        """How many messages have failed in other ways since the last success."""

        self._delivered: list[tuple[str, Notice]] = []
        """The notices that have been delivered, and are still in the state tree."""
        self._syncs_begun = 0
        self._syncs_done = 0

        self._memory_bytes = 0
        self._backlog = Backlog(engine, tree)
        self._unanswered: set[Hashable] = set()
        """The subjects that were moved to the backlog while a message may have arrived."""
        self._backlog_lock = asyncio.Lock()
        self._has_room = asyncio.Event()
        self._loader: asyncio.Task[None] | None = None

        keys = sorted(tree.values)
        next_number = int(keys[-1], 16) + 1 if keys else 0
        self._numbers = itertools.count(max(next_number, self._backlog.summary.next_number))
        for key in keys:
            notice = tree.get(key, Notice)
            assert notice
            self._enqueue(key, notice)
        self._start_loader()

    def __len__(self) -> int:
        return len(self._tree.values) + len(self._backlog)

    def __iter__(self) -> Iterator[Notice]:
        """Iterate over the notices that are in memory, oldest first."""
        return (self._tree.values[key] for key in sorted(self._tree.values))

    def add(self, notice: Notice) -> None:
        """Store and queue a notice, unless it is a reminder and its subject may have one queued."""
        if notice.is_reminder and (self._backlog or notice.subject in self._subjects):
            return
        key = f"{next(self._numbers):012x}"
        if self._backlog or self._memory_bytes >= MEMORY_BYTES_MAX:
            self._backlog.put(key, notice)
            self._start_loader()
        else:
            self._tree.set(key, notice)
            self._enqueue(key, notice)

    async def discard(self) -> AsyncIterator[list[Discarded]]:
        """Delete the undelivered notices. Yield them in parts, each in its own transaction."""
        async with self._backlog_lock:
            left = len(self._backlog)
            yield self._discard_memory()
            while left > 0 and (taken := await self._backlog.take()):
                left -= len(taken)
                yield [Discarded(each, each.subject in self._unanswered) for _, each in taken]
            self._unanswered.clear()
        self._has_room.set()

    def _discard_memory(self) -> list[Discarded]:
        self._flush_delivered()
        discarded = []
        for subject in self._subjects.values():
            for _, notice in subject.notices:
                discarded.append(Discarded(notice, subject.may_have_arrived))
            subject.notices.clear()
        for key in list(self._tree.values):
            self._tree.drop(key)
        self._memory_bytes = 0
        self._subjects.clear()
        self._ready.clear()
        self._retrying.clear()
        self._is_disabled = False
        self._mark_healthy()
        return discarded

    def enable(self) -> None:
        """Start sending again, if a 410 has disabled the channel."""
        self._is_disabled = False
        if self.channel:
            self._add_sender(self.channel)

    def hurry(self) -> None:
        """Stop damping flapping subjects. No more notices will come, so a delay gains nothing."""
        self._damper = None
        for subject in self._subjects.values():
            if subject.timer and not subject.failures:
                subject.timer.cancel()
                self._make_ready(subject)

    async def close(self, limit_s: float) -> None:
        """Stop sending. Messages in flight get `limit_s` to finish."""
        self._is_open = False
        if self._loader:
            self._loader.cancel()
        if self._senders:
            await asyncio.wait(self._senders, timeout=limit_s)
        for sender in self._senders:
            sender.cancel()
        self._flush_delivered()
        if self.channel:
            await self.channel.close()

    def _start_loader(self) -> None:
        if self._backlog and self.channel and self._is_open and not self._loader:
            loading = self._engine.background.supervise("backlog", self._load_loop)
            self._loader = self._tasks.create_task(loading)

    async def _load_loop(self) -> None:
        """Move the backlog into memory as room comes free, until it is empty."""
        while self._backlog:
            self._has_room.clear()
            if self._memory_bytes < MEMORY_BYTES_MAX // 2:
                await self._load_page()
                continue
            try:
                async with asyncio.timeout(_ROTATE_EVERY_S):
                    await self._has_room.wait()
            except TimeoutError:
                async with self._backlog_lock:
                    self._unload_delayed()
        self._loader = None

    async def _load_page(self) -> None:
        async with self._backlog_lock:
            for key, notice in await self._backlog.take():
                self._tree.set(key, notice)
                self._enqueue(key, notice)

    def _unload_delayed(self) -> None:
        """Move the subjects that are refused or flapping to the backlog, to let others go first."""
        if self._ready:
            return
        delayed = [subject for subject in self._subjects.values() if subject.timer]
        delayed += itertools.chain.from_iterable(self._retrying.values())
        self._retrying.clear()
        for subject in delayed:
            if subject.timer:
                subject.timer.cancel()
            del self._subjects[subject.name]
            if subject.may_have_arrived:
                self._unanswered.add(subject.name)
            for key, notice in subject.notices:
                self._memory_bytes -= _size_bytes(notice)
                self._tree.drop(key)
                self._backlog.put(key, notice)

    def _enqueue(self, key: str, notice: Notice) -> None:
        self._memory_bytes += _size_bytes(notice)
        name = notice.subject
        is_new = name not in self._subjects
        if is_new:
            self._subjects[name] = _Subject(name)
            self._subjects[name].may_have_arrived = name in self._unanswered
            self._unanswered.discard(name)
        subject = self._subjects[name]
        subject.notices.append((key, notice))
        subject.syncs_before = self._syncs_begun
        if is_new:
            self._schedule(subject)

    def _schedule(self, subject: _Subject, delay_s: float = 0.0) -> None:
        """Make a subject ready after a delay, or later if it is flapping."""
        # With a backlog, a message cannot merge all of a subject's notices, and a delay adds to it.
        if self._damper and not self._backlog:
            delay_s = max(delay_s, self._damper.delay_s(subject.name, self._loop.time()))
        if delay_s > 0:
            subject.timer = self._loop.call_later(delay_s, self._make_ready, subject)
        else:
            self._make_ready(subject)

    def _make_ready(self, subject: _Subject) -> None:
        subject.timer = None
        channel = self.channel
        if not (channel and subject.notices and self._is_open):
            return
        _, first = subject.notices[0]
        group = tuple([first.event.label(name, first.document) for name in channel.group_by])
        is_idle = not (self._ready or self._senders)
        if is_idle:
            self._next_send_at = max(self._next_send_at, self._loop.time() + channel.wait_s)
        queues = self._retrying if subject.failures else self._ready
        if group not in queues:
            queues[group] = deque()
        queues[group].append(subject)
        self._add_sender(channel)

    def _add_sender(self, channel: Channel) -> None:
        """Start one more sender task, if there is work and room for it."""
        if (self._ready or self._retrying) and len(self._senders) < self._senders_max(channel):
            self._senders.add(self._tasks.create_task(self._run_sender(channel)))

    def _senders_max(self, channel: Channel) -> int:
        if self._is_disabled:
            return 0
        failures = self._outages
        if not self._ready:
            failures += self._refusals
        return 1 if failures >= _FAILURES_TO_PROBE else channel.concurrency

    async def _run_sender(self, channel: Channel) -> None:
        try:
            await self._engine.background.supervise("notices", partial(self._send_loop, channel))
        finally:
            self._senders.discard(asyncio.current_task())

    async def _send_loop(self, channel: Channel) -> None:
        """Send messages until none is ready, or there are too many senders."""
        taken: dict[_Subject, list[Notice]] = {}
        try:
            while self._is_open and len(self._senders) <= self._senders_max(channel):
                if self._ready:
                    queues = self._ready
                    due_at = self._next_send_at
                elif self._retrying:
                    queues = self._retrying
                    due_at = max(self._next_send_at, self._next_retry_at)
                else:
                    break
                now = self._loop.time()
                if due_at > now:
                    await asyncio.sleep(min(due_at - now, _POLL_S))
                    continue
                self._next_send_at = now + channel.every_s
                taken = self._take_message(channel, queues)
                self._in_flight.update(taken)
                self._add_sender(channel)
                await self._deliver(channel, taken)
                self._in_flight.difference_update(taken)
                taken = {}
        except Exception:
            self._in_flight.difference_update(taken)
            self._requeue()
            raise

    def _requeue(self) -> None:
        """Rebuild the queues, as a sender that has failed may have taken subjects out of them."""
        self._ready.clear()
        self._retrying.clear()
        for subject in self._subjects.values():
            if not subject.timer and subject not in self._in_flight:
                self._make_ready(subject)

    def _take_message(self, channel: Channel, queues: _Queues) -> dict[_Subject, list[Notice]]:
        """Take as many subjects of the next group as fit in a message, each with its notices."""
        group, waiting = queues.popitem(last=False)
        taken: dict[_Subject, list[Notice]] = {}
        room = channel.capacity
        # Apprise does not say whether the service is down or refuses one line.
        is_probe = channel.merges and self._outages > _FAILURES_TO_PROBE
        while waiting and room > 0:
            queued = waiting[0].notices
            notices = [notice for _, notice in queued] if channel.merges else [queued[0][1]]
            room -= channel.size_of(notices)
            if room < 0 and taken:
                break
            taken[waiting.popleft()] = notices
            if is_probe:
                break
        if waiting:
            queues[group] = waiting
        return taken

    async def _sync(self) -> None:
        """Wait until all notices and deliveries so far are durable."""
        self._flush_delivered()
        self._syncs_begun += 1
        number = self._syncs_begun
        await self._engine.journal.durable()
        self._syncs_done = max(self._syncs_done, number)

    def _flush_delivered(self) -> None:
        """Delete the delivered notices from the state tree."""
        delivered = self._delivered
        self._delivered = []
        for key, notice in delivered:
            self._tree.drop(key)
            self._on_sent(notice)

    async def _deliver(self, channel: Channel, taken: dict[_Subject, list[Notice]]) -> None:
        if any(subject.syncs_before >= self._syncs_done for subject in taken):
            await self._sync()
        never_arrived = [subject for subject in taken if not subject.may_have_arrived]
        for subject in never_arrived:
            subject.may_have_arrived = True
        try:
            await channel.send(list(taken.values()))
        except FailedError as error:
            for subject in never_arrived:
                subject.may_have_arrived = error.fault.unanswered or error.fault.kind == "timeout"
            self._on_failure(channel, list(taken), error)
        except Exception as error:
            # If this were raised, it would end the server at each start. Its text may hold the URL.
            self._on_failure(channel, list(taken), failed("error", type(error).__name__))
        else:
            self._on_success(taken)

    def _mark_healthy(self) -> None:
        self.trouble = ""
        self.failing_since = None

    def _on_success(self, taken: dict[_Subject, list[Notice]]) -> None:
        self._outages = 0
        self._refusals = 0
        self._next_retry_at = 0.0
        if not self._is_disabled:
            self._mark_healthy()
        for subject, notices in taken.items():
            if not subject.notices:
                continue  # They have been discarded meanwhile.
            if not self._delivered:
                delay_s = _FLUSH_DELAY_S if self._ready else 0.0
                self._loop.call_later(delay_s, self._flush_delivered)
            for notice in notices:
                self._delivered.append(subject.notices.popleft())
                self._memory_bytes -= _size_bytes(notice)
            if self._memory_bytes < MEMORY_BYTES_MAX // 2:
                self._has_room.set()
            self.sent += len(notices)
            subject.syncs_before = self._syncs_begun
            subject.failures = 0
            subject.may_have_arrived = False
            if self._damper:
                self._damper.count_message(subject.name, self._loop.time())
            if subject.notices:
                self._schedule(subject)
            else:
                del self._subjects[subject.name]

    def _on_failure(self, channel: Channel, subjects: list[_Subject], error: FailedError) -> None:
        fault = error.fault
        if fault.status == HTTPStatus.GONE:
            self._is_disabled = True
            self.trouble = f"{fault.message}, so it is disabled until a test or a restart"
        elif not self._is_disabled:
            self.trouble = fault.message
        self.failing_since = self.failing_since or self._engine.now()

        retry_after_s = min(error.retry_after_s, _RETRY_AFTER_MAX_S)
        if fault.kind in ("unavailable", "denied"):
            self._back_off_channel(channel, subjects, retry_after_s)
        else:
            self._back_off_subjects(channel, subjects, retry_after_s)

    def _back_off_channel(
        self, channel: Channel, subjects: list[_Subject], retry_after_s: float
    ) -> None:
        """Pause all sending, as the receiver is down."""
        now = self._loop.time()
        if now >= self._outage_backoff_until:  # Messages that were in flight together count once.
            self._outages += 1
        backoff = Backoff(channel.backoff_s, _CHANNEL_BACKOFF_MAX_S)
        self._outage_backoff_until = now + max(retry_after_s, backoff.delay_s(self._outages - 1))
        self._next_send_at = max(self._next_send_at, self._outage_backoff_until)
        # A probe holds one subject, which may be what the service refuses. Others go first then.
        was_probe = channel.merges and self._outages > _FAILURES_TO_PROBE + 1
        for subject in subjects:
            if was_probe:
                subject.failures += 1
            self._schedule(subject)

    def _back_off_subjects(
        self, channel: Channel, subjects: list[_Subject], retry_after_s: float
    ) -> None:
        """Delay the subjects of a refused message, and all retries once there have been many."""
        now = self._loop.time()
        if self._refusals >= _FAILURES_TO_PROBE:
            backoff = Backoff(channel.backoff_s, _CHANNEL_BACKOFF_MAX_S)
            self._next_retry_at = now + backoff.delay_s(self._refusals - _FAILURES_TO_PROBE)
        self._refusals += 1
        self._next_send_at = max(self._next_send_at, now + retry_after_s)
        backoff = Backoff(channel.backoff_s, _SUBJECT_BACKOFF_MAX_S, jitter=_SUBJECT_JITTER)
        for subject in subjects:
            delay_s = backoff.delay_s(subject.failures)
            subject.failures += 1
            self._schedule(subject, delay_s)
