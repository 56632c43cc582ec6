"""How the leader reaches its helpers."""

import asyncio
import io
import os
import time

import aiohttp
import structlog

from headrace_engine.helpers import Errand, Helpers

ERRANDS = "/v1/errands/"
_CONNECT_S, _ANSWER_S, _SHUN_S = 2.0, 120.0, 10.0
_log = structlog.get_logger()


class Asking(Helpers):
    def __init__(self, own: str) -> None:
        self.own = own
        self._http = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(_ANSWER_S, sock_connect=_CONNECT_S),
            headers={"Authorization": f"Bearer {os.environ['HEADRACE_TOKEN']}"},
        )
        self._asked: dict[str, set[asyncio.Task[bytes | None]]] = {}
        """By helper that has a lease: the errands under way."""
        self._shunned: dict[str, float] = {}

    @property
    def urls(self) -> list[str]:
        return [url for url in sorted(self._asked) if self._shunned.get(url, 0) < time.monotonic()]

    def note(self, leased: list[str]) -> None:
        """One whose lease has run out may never answer."""
        if changed := self._asked.keys() ^ {*leased}:
            _log.info("helpers", urls=sorted(leased))
        for url in changed:
            self._shunned.pop(url, None)
            if url in leased:
                self._asked[url] = set()
            else:
                for task in self._asked.pop(url):
                    task.cancel()

    async def ask(self, url: str, errand: Errand, body: bytes) -> bytes | None:
        if (under_way := self._asked.get(url)) is None:
            return None
        under_way.add(task := asyncio.create_task(self._post(url, errand, body)))
        try:
            await asyncio.wait([task])
        finally:
            task.cancel()
            under_way.remove(task)
        return None if task.cancelled() else task.result()

    async def _post(self, url: str, errand: Errand, body: bytes) -> bytes | None:
        began = time.monotonic()
        try:
            async with self._http.post(url + ERRANDS + errand, data=io.BytesIO(body)) as answer:
                if answer.status == 409:
                    return None
                answer.raise_for_status()
                return await answer.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            _log.warning("helper failed", url=url, reason=str(error) or "it does not answer")
            # So one that hangs costs a small share of the time.
            self._shunned[url] = (now := time.monotonic()) + _SHUN_S * max(now - began, 1)
            return None

    async def aclose(self) -> None:
        await self._http.close()
