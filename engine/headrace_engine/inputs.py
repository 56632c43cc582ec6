"""How a runtime's streams are fed: live, from bounded sources such as files, or by a replay."""

from collections.abc import Collection

from headrace_engine.tasks import Condition, Scope


class Inputs:
    """What pipelines and queries must know about the sources of their streams.

    This is the only difference that they see between `serve`, `run` and `try`.
    """

    def __init__(
        self,
        *,
        is_live: bool = False,
        bounded: Collection[str] = (),
        replayed: Collection[str] | None = None,
    ) -> None:
        self.is_live = is_live
        """Whether events come as things happen, so that silence means that time has passed."""
        self.bounded = frozenset(bounded)
        """The streams whose source has an end. A lookup or a query waits for that end."""
        self.is_replaying = replayed is not None
        """Whether past events are appended in order of arrival, as if live and never idle."""
        self.replayed = frozenset(replayed or ())
        """The streams that the replay appends to."""
        self._unread = set(bounded)
        self._was_read = Condition()

    def mark_read(self, stream: str) -> None:
        """Record that a bounded source will append nothing more."""
        self._unread.discard(stream)
        self._was_read.notify_all()

    async def wait_until_read(self, stream: str, scope: Scope) -> None:
        """Wait for the end of a stream's source, if that is bounded."""
        if stream in self.bounded:
            await self._was_read.wait_for(lambda: stream not in self._unread, scope)
            scope.check()
