"""The other nodes of a store, which compute for the one that leads and commit nothing."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Literal, TypeVar

from headrace_dscl.network import digest

T = TypeVar("T")
Errand = Literal["steps", "chunk"]


class Helpers:
    """This one is a single process's, and has none."""

    own = ""
    """This node's URL."""

    @property
    def urls(self) -> list[str]:
        return []

    async def ask(self, url: str, errand: Errand, body: bytes) -> bytes | None:
        """None if it could not, for whatever reason. Who asks must then do without it."""
        return None

    async def spread(
        self, name: str, count: int, job: Callable[[str, list[int]], Awaitable[T]]
    ) -> list[T]:
        """Deal out that many partitions, and run a job for each node with those that it gets."""
        # By the name, so that what has few partitions does not all go to the same helpers.
        helpers = sorted(self.urls, key=lambda url: digest(f"{name} {url}".encode()))
        nodes = [*helpers, self.own][:count]
        jobs = (job(url, [*range(at, count, len(nodes))]) for at, url in enumerate(nodes))
        results = await asyncio.gather(*jobs, return_exceptions=True)
        found: list[T] = []
        for result in results:
            if isinstance(result, BaseException):
                raise result
            found.append(result)
        return found
