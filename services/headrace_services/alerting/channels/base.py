"""The interface between an outbox and a receiver of alerts."""

from collections.abc import Sequence
from typing import ClassVar

from headrace_dscl.durations import parse_duration
from headrace_services.alerting.config import ChannelConfig, Kind
from headrace_services.alerting.records import Notice

Message = Sequence[Sequence[Notice]]
"""What one request carries: for each subject (see `Notice.subject`), its notices, oldest first."""


class Channel:
    """Sends messages to one receiver, and tells the outbox how to pace and batch them.

    A subclass sets the defaults of its kind as class attributes. A channel's URL may be a secret,
    so the text of a channel's errors never contains the URL.
    """

    kind: ClassVar[Kind]
    wait_s = 0.0
    """How long an idle outbox waits for more notices before it sends the first."""
    every_s = 0.0
    """The least time between two messages."""
    remind_s = 0.0
    """How often an alert that is still firing is sent again, or 0 for never."""
    concurrency = 1
    """How many messages may be in flight at once."""
    backoff_s = 0.25
    """The delay after a first failure."""
    capacity = 1
    """The greatest total `size_of` the subjects in one message."""
    merges = False
    """Whether all queued notices of a subject go in one message. If so, flapping is damped too."""
    must_remind = False
    """Whether the receiver forgets an alert that is not repeated."""

    def __init__(self, config: ChannelConfig) -> None:
        if config.wait is not None:
            self.wait_s = parse_duration(config.wait)
        if config.every is not None:
            self.every_s = parse_duration(config.every)
        if config.remind is not None:
            self.remind_s = parse_duration(config.remind)
        if config.concurrency:
            self.concurrency = config.concurrency
        self.group_by = config.group_by

    def size_of(self, notices: Sequence[Notice]) -> int:
        """Return how much of a message's `capacity` these notices of one subject take."""
        return 1

    async def send(self, message: Message) -> None:
        """Send one message. Raises `FailedError`."""
        raise NotImplementedError

    async def close(self) -> None:
        """Close the channel's connections."""
