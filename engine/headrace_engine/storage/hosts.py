"""Connecting to PostgreSQL by a URL that may name several hosts."""

from collections import deque
from typing import Any
from urllib.parse import parse_qs, urlsplit

import asyncpg

_HOST_FAILURES = OSError, asyncpg.CannotConnectNowError, asyncpg.TargetServerAttributeNotMatched
"""The failures after which another host is worth trying."""


class Hosts:
    """The hosts of one URL, which are tried in order, each with an equal share of the time limit.

    asyncpg would spend the whole limit on a first host that hangs.
    """

    def __init__(self, url: str) -> None:
        """Raise `ValueError` if `url` cannot be parsed."""
        parts = urlsplit(url)
        credentials, at, hosts = parts.netloc.rpartition("@")
        self._urls = deque(
            url.replace(parts.netloc, credentials + at + host, 1) for host in hosts.split(",")
        )
        self._sets_session_attrs = "target_session_attrs" in parse_qs(parts.query)

    async def connect(self, limit_s: float, **options: Any) -> Any:
        """Connect to the first host that answers. A host that fails is tried last the next time.

        Among several hosts, only one that takes writes will do, unless the URL asks otherwise.
        """
        if len(self._urls) > 1 and not self._sets_session_attrs:
            options["target_session_attrs"] = "read-write"
        *others, last = self._urls
        per_host_s = limit_s / len(self._urls)
        for url in others:
            try:
                return await asyncpg.connect(url, timeout=per_host_s, **options)
            except _HOST_FAILURES:
                self._urls.remove(url)
                self._urls.append(url)
        return await asyncpg.connect(last, timeout=per_host_s, **options)
