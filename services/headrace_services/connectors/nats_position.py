"""A NATS source's stored position, and what it shows about messages that were missed.

A stream numbers the messages of all its subjects in one sequence. If the source's subject covers
them all, each number that is passed over is a message missed. In a stream that it shares, the
server keeps no record of whose messages it has dropped, so a gap is reported only where some of
them can have been ours.
"""

from bisect import bisect_right
from datetime import UTC, datetime

from msgspec import Struct
from nats.aio.msg import Msg
from nats.js import api

from headrace_engine.storage.keys import SourceKey
from headrace_services.connectors.source_link import SourceLink

_ROUNDING_S = 2e-6
"""The library rounds a message's time to microseconds."""


class Coverage(Struct):
    """What is stored beside the position, to tell whether messages were missed."""

    through: int
    """Each message of ours up to this sequence is stored, or was reported."""
    as_of: float = 0.0
    """The messages after `through` were published after this time."""
    last_time: float | None = None
    """The server's time of the last message stored."""
    taken: dict[str, int] = {}
    """By the name of each consumer that we may have on the server: how many it has delivered."""


def stream_sequence(message: Msg) -> int:
    return message.metadata.sequence.stream


def _covers(pattern: str, subject: str) -> bool:
    """Whether a pattern matches all that another does."""
    ours = pattern.split(".")
    theirs = subject.split(".")
    for our, their in zip(ours, theirs, strict=False):
        if our == ">":
            return True
        if their == ">" or our not in ("*", their):
            return False
    return len(ours) == len(theirs)


class Position:
    """Where a source is in its stream. Its methods report gaps; `save` must follow with no `await`."""

    def __init__(self, link: SourceLink, about: api.StreamInfo) -> None:
        self._link = link
        self._config = config = about.config
        self._born = f"{config.name} {about.created}"
        self._is_shared = bool(config.sources or config.subject_transform) or not all(
            _covers(link.target, subject) for subject in config.subjects or ()
        )
        self._is_compacted = config.max_msgs_per_subject == 1
        self._has_unknown_start = False
        """Format 1 does not say where a source that has read nothing began."""
        self.sequence = 0
        """That of the last message stored, or 0 to read from the start."""
        self.coverage = _from_the_start(about.state)

    @property
    def counts_each(self) -> bool:
        """Whether each sequence that is passed over is a message missed."""
        return not (self._is_shared or self._is_compacted)

    @property
    def start_time(self) -> datetime | None:
        """Where to go on if the stream has lost its end, so that sequences mean nothing."""
        last_time = self.coverage.last_time
        if self.sequence or last_time is None:
            return None
        return datetime.fromtimestamp(last_time + _ROUNDING_S, UTC)

    def save(self) -> None:
        self._link.tree.set(SourceKey.POSITION, [self._born, self.sequence])
        self._link.tree.set(SourceKey.COVERAGE, self.coverage)

    def resume(
        self, state: api.StreamState, consumers: list[api.ConsumerInfo], oldest_time: float | None
    ) -> None:
        """Take up the stored position. `consumers` are those of ours that the server has."""
        stored = self._link.tree.get(SourceKey.POSITION, list)
        if stored is None:
            return
        born, sequence = stored
        coverage = self._link.tree.get(SourceKey.COVERAGE, Coverage)
        is_old_backup = coverage is None and self._link.restored_at is not None
        # An update can change a stream's birth. A consumer that this store made shows that it is the
        # same stream, and so does a message that is no newer than those stored. A consumer that the
        # original of a restored store made may be on a later stream.
        if coverage:
            has_own_consumer = any(consumer.name in coverage.taken for consumer in consumers)
        else:
            has_own_consumer = bool(consumers) and not is_old_backup
        last_time = coverage.last_time if coverage else None
        has_old_message = (
            born.partition(" ")[0] == self._config.name
            and oldest_time is not None
            and last_time is not None
            and oldest_time <= last_time + _ROUNDING_S
        )
        if born != self._born and not (has_own_consumer or has_old_message):
            known = (
                "was made anew. What was unread in the old one is gone, and the new one is read "
                "from its start"
            )
            if is_old_backup:
                known += (
                    ". If it was only updated, which this backup cannot tell, events come twice"
                )
            self._report(known, state.last_seq, stored=sequence)
            return
        if coverage:
            is_behind = any(_was_told_more(one, coverage, sequence) for one in consumers)
        else:
            is_behind = is_old_backup and any(_has_passed(one, sequence) for one in consumers)
        self.sequence = sequence
        self.coverage = coverage or Coverage(sequence)
        self._has_unknown_start = coverage is None and sequence == 0
        through = self.coverage.through
        if max(sequence, through) > state.last_seq:
            self.rewind(state)
        elif not self._is_shared or self._config.retention == api.RetentionPolicy.LIMITS:
            self.check_retention(state, through)
        elif is_behind and state.last_seq > through:
            self._report(
                f"has dropped messages after {through} that were acknowledged but are not in this "
                "store, which is older than they are",
                through,
            )
        elif self._lost_interest(state, consumers):
            self._report(
                f"keeps messages only for its consumers, and had none of ours for some of "
                f"{through + 1} to {state.last_seq}",
                through,
            )
            self.coverage.through = state.last_seq
        else:
            self.check_retention(state, through)

    def _lost_interest(self, state: api.StreamState, consumers: list[api.ConsumerInfo]) -> bool:
        is_by_interest = self._config.retention == api.RetentionPolicy.INTEREST
        return is_by_interest and not consumers and state.last_seq > self.coverage.through

    def rewind(self, state: api.StreamState) -> None:
        """The server has lost messages that it had delivered, and uses their sequences again."""
        last_time = self.coverage.last_time
        onward = "from its start" if last_time is None else "from the time of the last one stored"
        self._report(
            f"has lost its end, as in a power cut or a restore. What was unread then is gone, "
            f"and it is read {onward}",
            self.sequence,
        )
        self.sequence = 0
        self.coverage.through = state.last_seq

    def is_newer(self, message: Msg) -> bool:
        """Whether a message was published after the last one stored."""
        last_time = self.coverage.last_time
        published = message.metadata.timestamp.timestamp()
        return last_time is not None and published > last_time + _ROUNDING_S

    def check_retention(self, state: api.StreamState, after: int, before: int = 2**64) -> None:
        """Report the messages between two sequences that the stream no longer holds."""
        first = max(after, self.coverage.through) + 1
        last = min(state.first_seq, before) - 1
        if first > last or not self._can_have_dropped(state, first):
            return
        known = f"dropped the messages {first} to {last} before they were read"
        if self._is_shared:
            known = (
                f"dropped the messages {first} to {last}, and any of {self._link.target!r} among "
                "them may not have been read. It has other subjects too"
            )
        if self._has_unknown_start and first == 1:
            known += ". They may have gone before this source first started"
        self._report(known, first, first=first, last=last)
        self.coverage.through = last

    def _can_have_dropped(self, state: api.StreamState, first: int) -> bool:
        """Whether a message of ours can have gone unread, once the stream's start has passed it."""
        config = self._config
        if self.counts_each:
            return True
        if config.retention == api.RetentionPolicy.LIMITS and not self._is_compacted:
            return True
        # Acknowledgements or newer values move the start too, so one of the limits must be in reach.
        if config.max_age and self._link.engine.now() - self.coverage.as_of >= config.max_age:
            return True
        if config.discard == api.DiscardPolicy.NEW:
            return False
        is_over_count = 0 < (config.max_msgs or 0) <= state.last_seq - first
        return is_over_count or 0 < (config.max_bytes or 0) <= 2 * state.bytes

    def advance(self, messages: list[Msg]) -> None:
        """These messages, all after `sequence`, are being stored."""
        coverage = self.coverage
        last = messages[-1].metadata
        self.sequence = last.sequence.stream
        coverage.last_time = last.timestamp.timestamp()
        if self.sequence <= coverage.through:
            return
        first = coverage.through + 1
        came = len(messages) - bisect_right(messages, coverage.through, key=stream_sequence)
        missing = self.sequence - coverage.through - came
        if missing and self.counts_each:
            known = (
                f"dropped {missing:,} of the messages {first} to {self.sequence - 1} "
                "before they were read"
            )
            self._report(known, first, first=first, last=self.sequence - 1, missing=missing)
        coverage.through = self.sequence
        coverage.as_of = coverage.last_time

    def caught_up(self, state: api.StreamState, asked_at: float) -> None:
        """The consumer had nothing to deliver after the stream was in that state."""
        if self.counts_each:
            return
        if state.last_seq > self.coverage.through or self._config.max_age:
            self.coverage.through = max(self.coverage.through, state.last_seq)
            self.coverage.as_of = asked_at
            self.save()

    def _report(self, known: str, sequence: int, **facts: int) -> None:
        name = self._config.name
        self._link.report_gap(
            f"{self._born} at {sequence}", f"the NATS stream {name!r} {known}", stream=name, **facts
        )


def _was_told_more(consumer: api.ConsumerInfo, coverage: Coverage, sequence: int) -> bool:
    """Whether a consumer is ahead of this store, as after a restore from a backup."""
    taken = coverage.taken.get(consumer.name)
    floor = consumer.ack_floor
    if taken is None:
        start = consumer.config.opt_start_seq
        return start is None or start > max(sequence, 1) or bool(floor and floor.consumer_seq)
    return bool(floor and floor.consumer_seq > taken)


def _has_passed(consumer: api.ConsumerInfo, sequence: int) -> bool:
    """The same for format 1, which has only the sequence to compare with."""
    return bool(consumer.ack_floor and consumer.ack_floor.stream_seq > sequence)


def _from_the_start(state: api.StreamState) -> Coverage:
    """What went before a source began is no gap, and neither are the holes that were there."""
    has_holes = state.messages < state.last_seq - state.first_seq + 1
    return Coverage(state.last_seq if has_holes else max(state.first_seq - 1, 0))
