"""Connecting to PostgreSQL by a URL that may name several hosts."""

from collections import deque
from typing import Any
from urllib.parse import parse_qs, urlsplit

import asyncpg

_OF_ONE_HOST = OSError, asyncpg.CannotConnectNowError, asyncpg.TargetServerAttributeNotMatched


class Hosts:
    """Tries each host in turn. asyncpg would spend all its time on a first one that hangs."""

    def __init__(self, url: str) -> None:
        """Raises `ValueError` if that is no URL."""
        parts = urlsplit(url)
        credentials, at, hosts = parts.netloc.rpartition("@")
        self._urls = deque(
            url.replace(parts.netloc, credentials + at + host, 1) for host in hosts.split(",")
        )
        self._names_a_role = "target_session_attrs" in parse_qs(parts.query)

    async def connect(self, limit_s: float, **options: Any) -> Any:
        """A connection to a host that takes writes. One that has failed is tried last next time."""
        if len(self._urls) > 1 and not self._names_a_role:
            options["target_session_attrs"] = "read-write"
        *others, last = self._urls
        share_s = limit_s / len(self._urls)
        for url in others:
            try:
                return await asyncpg.connect(url, timeout=share_s, **options)
            except _OF_ONE_HOST:
                self._urls.remove(url)
                self._urls.append(url)
        return await asyncpg.connect(last, timeout=share_s, **options)
