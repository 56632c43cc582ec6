"""Work, as the crash guard knows it again after a restart."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import xxhash

from headrace_engine.tasks import Scope


def key_of(name: str) -> int:
    """Return the number by which work of this name is marked. It is never 0."""
    return xxhash.xxh3_64_intdigest(name.encode()) | 1


class Work:
    """What the guard asks of work. Only `key` is used unless the work is a suspect."""

    __slots__ = ()

    stops_run = False
    """Whether isolating it stops a run. If not, the guard refuses it while its incident is open."""

    @property
    def key(self) -> int:
        raise NotImplementedError

    @property
    def subject(self) -> dict[str, str]:
        """The key of its incident."""
        raise NotImplementedError

    @property
    def description(self) -> str:
        """Words that complete "the process has died twice in"."""
        raise NotImplementedError

    @property
    def facts(self) -> dict[str, object]:
        """What to add to the row of its incident."""
        return {}

    @property
    def scope(self) -> Scope:
        """Ends its wait for a trial."""
        return Scope()

    async def position(self) -> int:
        """Return how far it has got. Deaths at different positions are not in the same work."""
        return 0

    def held_back(self) -> AbstractContextManager[None]:
        """Return the context in which it waits for its trial."""
        return nullcontext()

    def isolate(self, cause: str) -> str:
        """Do whatever commits with its incident, and return the incident's message."""
        return f"Work is isolated, because {cause}"


class NamedWork(Work):
    """Work outside a run, which the key of its incident names."""

    __slots__ = ("_description", "_position", "_subject")

    def __init__(
        self, subject: dict[str, str], description: str, position: Callable[[], int] = int
    ) -> None:
        self._subject = subject
        self._description = description
        self._position = position

    @property
    def key(self) -> int:
        return key_of(repr(self._subject))

    @property
    def subject(self) -> dict[str, str]:
        return self._subject

    @property
    def description(self) -> str:
        return self._description

    async def position(self) -> int:
        return self._position()
