"""Which events may not be on disk yet, so that a reader of older ones waits for no commit."""

from headrace_engine.storage.journal import Journal


class UnsyncedEvents:
    """Keeps each stream's first offset in the open transaction, and in the one before it."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._open: dict[str, int] = {}
        self._closed: dict[str, int] = {}
        journal.before_commit.append(self._note_commit)

    def add(self, stream: str, start: int) -> None:
        self._open.setdefault(stream, start)

    async def wait(self, stream: str, stop: int) -> None:
        """Return once a stream's events before this offset are on disk."""
        if min(self._open.get(stream, stop), self._closed.get(stream, stop)) < stop:
            await self._journal.durable()

    def _note_commit(self) -> None:
        """A transaction is about to be closed, so the one before it is on disk."""
        self._closed = self._open
        self._open = {}
