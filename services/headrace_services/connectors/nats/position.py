"""The stored position of a NATS source, and the detection of gaps from that position.

A JetStream stream numbers the messages of all its subjects in one sequence. If the source's subject
covers all those subjects, every skipped number is a missed message. If the stream has other
subjects too, the server does not record which subjects it has dropped messages from. A gap is then
reported only if some dropped messages can have been for the source.
"""

from bisect import bisect_right
from datetime import UTC, datetime

from msgspec import Struct, field
from nats.aio.msg import Msg
from nats.js import api

from headrace_engine.storage.keys import SourceKey
from headrace_services.connectors.source_context import SourceTaskContext

_ROUNDING_S = 2e-6
"""The library rounds a message's time to microseconds."""


class Coverage(Struct):
    """The state that is stored beside the position, to detect missed messages."""

    through: int
    """Every message of the subject up to this sequence is stored, or was reported in a gap."""
    as_of: float = 0.0
    """The messages after `through` were published after this time."""
    last_time: float | None = None
    """The server's time of the last message stored."""
    received: dict[str, int] = field(default_factory=dict, name="taken")
    """The count of messages received from each of the source's consumers that may still exist."""


def stream_sequence(message: Msg) -> int:
    return message.metadata.sequence.stream


def _covers(pattern: str, subject: str) -> bool:
    """Return whether `pattern` matches every subject that the pattern `subject` matches."""
    ours = pattern.split(".")
    theirs = subject.split(".")
    for our, their in zip(ours, theirs, strict=False):
        if our == ">":
            return True
        if their == ">" or our not in ("*", their):
            return False
    return len(ours) == len(theirs)


class Position:
    """A source's position in its JetStream stream.

    Methods that move the position may report a gap. Call `save` before the next `await`, so that
    the gap and the position commit together.
    """

    def __init__(self, context: SourceTaskContext, info: api.StreamInfo) -> None:
        self._context = context
        self._config = config = info.config
        self._stream_identity = f"{config.name} {info.created}"
        self._is_shared = bool(config.sources or config.subject_transform) or not all(
            _covers(context.target, subject) for subject in config.subjects or ()
        )
        self._is_compacted = config.max_msgs_per_subject == 1
        self._has_unknown_start = False
        """Format 1 did not record where a source began if the source had read nothing."""
        self.sequence = 0
        """The sequence of the last message stored, or 0 to read from the start."""
        self.coverage = _from_the_start(info.state)

    @property
    def is_contiguous(self) -> bool:
        """Whether the subject's sequences are consecutive, so that a skipped one is a lost message."""
        return not (self._is_shared or self._is_compacted)

    @property
    def start_time(self) -> datetime | None:
        """The time to resume from after a `rewind`, when sequences are unreliable. Otherwise None."""
        last_time = self.coverage.last_time
        if self.sequence or last_time is None:
            return None
        return datetime.fromtimestamp(last_time + _ROUNDING_S, UTC)

    def save(self) -> None:
        self._context.tree.set(SourceKey.POSITION, [self._stream_identity, self.sequence])
        self._context.tree.set(SourceKey.COVERAGE, self.coverage)

    def resume(
        self, state: api.StreamState, consumers: list[api.ConsumerInfo], oldest_time: float | None
    ) -> None:
        """Load the stored position, compare it with the stream's state, and report any gap.

        `consumers` are this source's consumers that exist on the server. `oldest_time` is when the
        stream's oldest message was published.
        """
        stored = self._context.tree.get(SourceKey.POSITION, list)
        if stored is None:
            return
        stream_identity, sequence = stored
        coverage = self._context.tree.get(SourceKey.COVERAGE, Coverage)
        is_old_backup = coverage is None and self._context.restored_at is not None
        # An update can change a stream's creation time. It is still the same stream if it has a
        # consumer that this store made, or a message that is no newer than those stored. A consumer
        # that the original of a restored store made proves nothing: it may be on a later stream.
        if coverage:
            has_own_consumer = any(consumer.name in coverage.received for consumer in consumers)
        else:
            has_own_consumer = bool(consumers) and not is_old_backup
        last_time = coverage.last_time if coverage else None
        has_old_message = (
            stream_identity.partition(" ")[0] == self._config.name
            and oldest_time is not None
            and last_time is not None
            and oldest_time <= last_time + _ROUNDING_S
        )
        if stream_identity != self._stream_identity and not (has_own_consumer or has_old_message):
            description = (
                "was made anew. What was unread in the old one is gone, and the new one is read "
                "from its start"
            )
            if is_old_backup:
                description += (
                    ". If it was only updated, which this backup cannot tell, events come twice"
                )
            self._report_gap(description, state.last_seq, stored=sequence)
            return
        if coverage:
            is_behind = any(_is_ahead(consumer, coverage, sequence) for consumer in consumers)
        else:
            is_behind = is_old_backup and any(
                _has_passed(consumer, sequence) for consumer in consumers
            )
        self.sequence = sequence
        self.coverage = coverage or Coverage(sequence)
        self._has_unknown_start = coverage is None and sequence == 0
        through = self.coverage.through
        if max(sequence, through) > state.last_seq:
            self.rewind(state)
        elif not self._is_shared or self._config.retention == api.RetentionPolicy.LIMITS:
            self.check_retention(state, through)
        elif is_behind and state.last_seq > through:
            self._report_gap(
                f"has dropped messages after {through} that were acknowledged but are not in this "
                "store, which is older than they are",
                through,
            )
        elif self._lost_interest(state, consumers):
            self._report_gap(
                f"keeps messages only for its consumers, and had none of ours for some of "
                f"{through + 1} to {state.last_seq}",
                through,
            )
            self.coverage.through = state.last_seq
        else:
            self.check_retention(state, through)

    def _lost_interest(self, state: api.StreamState, consumers: list[api.ConsumerInfo]) -> bool:
        """Return whether a stream with interest retention got messages without our consumer."""
        is_by_interest = self._config.retention == api.RetentionPolicy.INTEREST
        return is_by_interest and not consumers and state.last_seq > self.coverage.through

    def rewind(self, state: api.StreamState) -> None:
        """Go back and report a gap, as the server has lost messages and reuses their sequences."""
        last_time = self.coverage.last_time
        onward = "from its start" if last_time is None else "from the time of the last one stored"
        self._report_gap(
            f"has lost its end, as in a power cut or a restore. What was unread then is gone, "
            f"and it is read {onward}",
            self.sequence,
        )
        self.sequence = 0
        self.coverage.through = state.last_seq

    def is_newer(self, message: Msg) -> bool:
        """Return whether a message was published after the last message stored."""
        last_time = self.coverage.last_time
        published = message.metadata.timestamp.timestamp()
        return last_time is not None and published > last_time + _ROUNDING_S

    def check_retention(self, state: api.StreamState, after: int, before: int = 2**64) -> None:
        """Report a gap if the stream has dropped unread messages between two sequences."""
        first = max(after, self.coverage.through) + 1
        last = min(state.first_seq, before) - 1
        if first > last or not self._can_have_dropped(state, first):
            return
        description = f"dropped the messages {first} to {last} before they were read"
        if self._is_shared:
            description = (
                f"dropped the messages {first} to {last}, and any of {self._context.target!r} among "
                "them may not have been read. It has other subjects too"
            )
        if self._has_unknown_start and first == 1:
            description += ". They may have gone before this source first started"
        self._report_gap(description, first, first=first, last=last)
        self.coverage.through = last

    def _can_have_dropped(self, state: api.StreamState, first: int) -> bool:
        """Return whether the stream's start can have passed an unread message of the subject."""
        config = self._config
        if self.is_contiguous:
            return True
        if config.retention == api.RetentionPolicy.LIMITS and not self._is_compacted:
            return True
        # Acknowledgements or newer values move the start too, so one of the limits must be in reach.
        if config.max_age and self._context.engine.now() - self.coverage.as_of >= config.max_age:
            return True
        if config.discard == api.DiscardPolicy.NEW:
            return False
        is_over_count = 0 < (config.max_msgs or 0) <= state.last_seq - first
        return is_over_count or 0 < (config.max_bytes or 0) <= 2 * state.bytes

    def advance(self, messages: list[Msg]) -> None:
        """Move past messages that are being stored, all of which come after `sequence`."""
        coverage = self.coverage
        last = messages[-1].metadata
        self.sequence = last.sequence.stream
        coverage.last_time = last.timestamp.timestamp()
        if self.sequence <= coverage.through:
            return
        first = coverage.through + 1
        arrived = len(messages) - bisect_right(messages, coverage.through, key=stream_sequence)
        missing = self.sequence - coverage.through - arrived
        if missing and self.is_contiguous:
            description = (
                f"dropped {missing:,} of the messages {first} to {self.sequence - 1} "
                "before they were read"
            )
            self._report_gap(
                description, first, first=first, last=self.sequence - 1, missing=missing
            )
        coverage.through = self.sequence
        coverage.as_of = coverage.last_time

    def caught_up(self, state: api.StreamState, asked_at: float) -> None:
        """Record that the consumer had nothing to deliver when the stream was in this state."""
        if self.is_contiguous:
            return
        if state.last_seq > self.coverage.through or self._config.max_age:
            self.coverage.through = max(self.coverage.through, state.last_seq)
            self.coverage.as_of = asked_at
            self.save()

    def _report_gap(self, description: str, sequence: int, **facts: int) -> None:
        name = self._config.name
        self._context.report_gap(
            f"{self._stream_identity} at {sequence}",
            f"the NATS stream {name!r} {description}",
            stream=name,
            **facts,
        )


def _is_ahead(consumer: api.ConsumerInfo, coverage: Coverage, sequence: int) -> bool:
    """Return whether a consumer is ahead of this store, as after a restore from a backup."""
    received = coverage.received.get(consumer.name)
    floor = consumer.ack_floor
    if received is None:
        start = consumer.config.opt_start_seq
        return start is None or start > max(sequence, 1) or bool(floor and floor.consumer_seq)
    return bool(floor and floor.consumer_seq > received)


def _has_passed(consumer: api.ConsumerInfo, sequence: int) -> bool:
    """Like `_is_ahead`, for format 1, which stored only the sequence."""
    return bool(consumer.ack_floor and consumer.ack_floor.stream_seq > sequence)


def _from_the_start(state: api.StreamState) -> Coverage:
    """Return a new source's coverage. Messages that were dropped before it began are not a gap."""
    has_holes = state.messages < state.last_seq - state.first_seq + 1
    return Coverage(state.last_seq if has_holes else max(state.first_seq - 1, 0))
