"""The registry of consumer offsets: who reads each stream, and how far each reader has come.

Every consumer commits its offset in the same transaction as its effects, so the offset is stored
with the consumer's own state: a pipeline's in its run, and a sink's in its binding. The registry
keeps no second copy that could disagree. Each kind of consumer has an `OffsetProvider` instead,
and whoever needs offsets or lags, as retention does, asks the registry and sees all kinds at once.

A reading has two phases. The providers first do whatever needs the store. Then all of them report
with no `await` in between, so a caller who acts at once cannot miss a consumer that has just begun.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Literal, Protocol

from msgspec import Struct

if TYPE_CHECKING:
    from headrace_engine.log.streams import Log  # It imports Arrow.

ConsumerKind = Literal["pipeline", "other-side", "next-run", "sink", "alert-delivery"]
"""`other-side` is the second stream of a join or a lookup. `next-run` is a run that does not exist
yet, and that will go on from where a pipeline with start="last-run" has stopped."""


class ConsumerOffset(Struct, frozen=True, kw_only=True):
    """Where one consumer stands in one stream."""

    stream: str
    kind: ConsumerKind
    name: str
    """The id of the pipeline or stage, or the name of a sink's connector."""
    offset: int
    """The offset of the first event that the consumer has not committed."""
    document: str = ""
    run: str | None = None
    is_running: bool = False
    idle_state: str = ""
    """The state of its run, if that reads no further until an operator acts. Otherwise empty."""
    until: int | None = None
    """The offset at which the consumer will stop, if that is fixed."""
    rereads: bool = False
    """Whether the consumer may have to read the whole stream again."""

    @property
    def needs_from(self) -> int:
        """The lowest offset that retention must keep for this consumer."""
        return 0 if self.rereads else self.offset

    def lag(self, log: Log) -> int:
        """Return how many stored events the consumer has yet to commit."""
        stream = log[self.stream]
        end = stream.head.end_offset if self.until is None else self.until
        return max(end - stream.first_from(self.offset), 0)


class OffsetProvider(Protocol):
    """Reports the offsets of one kind of consumer."""

    async def refresh(self) -> None:
        """Read from the store whatever `offsets` needs."""

    def offsets(self) -> Iterable[ConsumerOffset]:
        """Report every consumer. An offset that is in doubt must be too low, never too high."""


class InMemoryOffsets:
    """The `OffsetProvider` for consumers whose offsets are always at hand."""

    def __init__(self, report: Callable[[], Iterable[ConsumerOffset]]) -> None:
        self._report = report

    async def refresh(self) -> None:
        """There is nothing to read."""

    def offsets(self) -> Iterable[ConsumerOffset]:
        return self._report()


class ConsumerRegistry:
    """The one place in which all consumers of all streams are seen."""

    def __init__(self, log: Log, providers: Sequence[OffsetProvider]) -> None:
        self._log = log
        self._providers = providers

    async def offsets(self) -> list[ConsumerOffset]:
        """Return all consumers. The list is complete until the caller's next `await`."""
        for provider in self._providers:
            await provider.refresh()
        return [consumer for provider in self._providers for consumer in provider.offsets()]

    def lag(self, consumer: ConsumerOffset) -> int:
        return consumer.lag(self._log)
