"""The HTTP API, from Python."""

import io
import ipaddress
import os
from collections.abc import AsyncIterator, Collection, Iterable, Mapping
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote, urlsplit

import aiohttp
import msgspec
import platformdirs
from yarl import URL

from headrace.language import UsageError
from headrace.text import Typed

DEFAULT_URL = "http://127.0.0.1:7411"
Json = dict[str, Any]


class ApiError(Exception):
    """The server has refused a request. `problem` is its RFC 9457 object."""

    def __init__(self, status: int, problem: Json) -> None:
        super().__init__(problem["detail"])
        self.status, self.problem = status, problem


def token_file(port: int) -> Path:
    return platformdirs.user_state_path("headrace") / f"token-{port}"


def is_loopback(url: str) -> bool:
    try:
        name = urlsplit(url).hostname or ""
        return name == "localhost" or ipaddress.ip_address(name).is_loopback
    except ValueError:
        return False


def check_server_url(url: str, given_as: str) -> None:
    """Refuse a URL that could hold a credential, since messages and logs show a server's URL.

    The error does not quote it: it may be a sign-in link, or the store's URL.
    """
    if not url.lower().startswith(("http://", "https://")) or any(mark in url for mark in "@?#"):
        raise UsageError(
            f"{given_as} must be like {DEFAULT_URL}, with no user, password, query or fragment"
        )


def _own_token(url: str) -> str:
    """The one that a server on this machine has left. It goes to no other."""
    try:
        return token_file(urlsplit(url).port or 0).read_text() if is_loopback(url) else ""
    except (ValueError, OSError):
        return ""


def endpoint_id(url: str) -> str:
    return url.partition("://")[2].strip("/").replace("/", "-") or url


def _settings(values: Mapping[str, Any] | None) -> dict[str, Any]:
    given = (values or {}).items()
    return {
        "set": [f"{name}={value}" for name, value in given if isinstance(value, Typed)],
        "set_json": [
            f"{name}={msgspec.json.encode(value).decode()}"
            for name, value in given
            if not isinstance(value, Typed)
        ],
    }


class Client:
    """Use it in `async with`. A run goes by its id, or by its document's name."""

    def __init__(self, url: str | None = None, token: str | None = None) -> None:
        self.url = (url or os.environ.get("HEADRACE_URL") or DEFAULT_URL).rstrip("/")
        check_server_url(self.url, "the server's URL" if url else "HEADRACE_URL")
        self._token = token or os.environ.get("HEADRACE_TOKEN") or _own_token(self.url)
        if not self._token.isprintable():
            name = "the token" if token else "HEADRACE_TOKEN"
            raise UsageError(f"{name} has a line break or another control character; remove it")

    async def __aenter__(self) -> Self:
        headers = {"Authorization": f"Bearer {self._token}"}
        self._session = aiohttp.ClientSession(
            headers=headers, timeout=aiohttp.ClientTimeout(sock_connect=10)
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    @asynccontextmanager
    async def open(
        self,
        method: str,
        *path: str,
        body: bytes | str | None = None,
        media_type: str = "application/json",
        key: str | None = None,
        **query: Any,
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Any route, by the parts of its path after `/v1`."""
        pairs = [
            (name, str(value).lower() if isinstance(value, bool) else str(value))
            for name, given in query.items()
            for value in (given if isinstance(given, list | tuple) else [given])
            if value is not None
        ]
        url = URL(
            "/".join([self.url, "v1", *(quote(part, safe="") for part in path)]), encoded=True
        ).with_query(pairs)
        headers = {"Content-Type": media_type} | ({"Idempotency-Key": key} if key else {})
        data = (
            aiohttp.BytesIOPayload(io.BytesIO(body.encode() if isinstance(body, str) else body))
            if body
            else None
        )
        try:
            response = await self._session.request(
                method, url, data=data, headers=headers, allow_redirects=False
            )
        except aiohttp.ClientResponseError:
            # The repr of that error has the request's headers, and so the token.
            raise aiohttp.ClientConnectionError("its answer is not HTTP") from None
        async with response:
            if response.status >= 300:
                is_ours = response.content_type == "application/problem+json"
                raise ApiError(
                    response.status,
                    msgspec.json.decode(await response.read())
                    if is_ours
                    else {"detail": f"{self.url} answered {response.status}"},
                )
            yield response

    async def request(self, method: str, *path: str, **options: Any) -> Any:
        async with self.open(method, *path, **options) as response:
            return msgspec.json.decode(await response.read() or b"null")

    async def _lines(self, *path: str, **query: Any) -> AsyncIterator[Json]:
        async with self.open("GET", *path, **query) as response:
            rest = b""
            async for part in response.content.iter_any():
                whole, _, rest = (rest + part).rpartition(b"\n")
                for record in msgspec.json.Decoder().decode_lines(whole):
                    yield record

    async def submit(
        self,
        document: str | bytes,
        values: Mapping[str, Any] | None = None,
        *,
        start: bool = True,
        wait: str | None = None,
        key: str | None = None,
        name: str | None = None,
    ) -> Any:
        return await self.request(
            "POST",
            "runs",
            body=document,
            media_type="application/xml",
            key=key,
            **_settings(values),
            start=start,
            wait=wait,
            name=name,
        )

    async def apply(
        self,
        name: str,
        document: str | bytes,
        values: Mapping[str, Any] | None = None,
        *,
        reset: Collection[str] = (),
        dry_run: bool = False,
    ) -> Any:
        return await self.request(
            "PUT",
            "documents",
            name,
            body=document,
            media_type="application/xml",
            **_settings(values),
            reset=[*reset],
            dry_run=dry_run,
        )

    async def change(
        self,
        run: str,
        document: str | bytes | None = None,
        values: Mapping[str, Any] | None = None,
        *,
        reset: Collection[str] = (),
    ) -> Any:
        return await self.request(
            "PUT",
            "runs",
            run,
            "document",
            body=document,
            media_type="application/xml",
            **_settings(values),
            reset=[*reset],
        )

    async def run(self, run: str, wait: str | None = None) -> Any:
        return await self.request("GET", "runs", run, wait=wait)

    async def runs(
        self, name: str | None = None, state: str | None = None, parent: str | None = None
    ) -> AsyncIterator[Json]:
        """Newest first."""
        before = None
        while True:
            page = await self.request(
                "GET", "runs", name=name, state=state, parent=parent, before=before
            )
            for run in page["runs"]:
                yield run
            if not (before := page["next"]):
                return

    async def command(self, run: str, command: str, wait: str | None = None) -> Any:
        """`start`, `stop`, `resume` or `cancel`."""
        return await self.request("POST", "runs", run, command, wait=wait)

    async def signal(
        self, run: str, name: str, value: Any = None, *, key: str | None = None
    ) -> Any:
        return await self.request(
            "POST", "runs", run, "signals", name, body=msgspec.json.encode(value), key=key
        )

    async def register(
        self, service: str, endpoint: str, url: str, ttl: str | None = None, **more: Any
    ) -> Any:
        """`more` is `health`, `labels`, `capacity` and `load`."""
        return await self.request(
            "PUT",
            "services",
            service,
            "endpoints",
            endpoint,
            body=msgspec.json.encode({"url": url, "ttl": ttl, **more}),
        )

    async def publish(
        self,
        stream: str,
        events: Iterable[Mapping[str, Any]] | Mapping[str, Any],
        *,
        key: str | None = None,
    ) -> Any:
        body = msgspec.json.Encoder().encode_lines(
            [events] if isinstance(events, Mapping) else events
        )
        return await self.request(
            "POST",
            "streams",
            stream,
            "events",
            body=body,
            media_type="application/x-ndjson",
            key=key,
        )

    async def query(self, sql: str, **variables: Any) -> list[Json]:
        """The rows of one SELECT. `$name` in it is that variable."""
        return await self._rows({"sql": sql, "variables": variables}, "query")

    async def cube(
        self, name: str, *by: str, where: str | None = None, pivot: str | None = None
    ) -> list[Json]:
        return await self._rows({"by": by, "where": where, "pivot": pivot}, "cubes", name, "query")

    async def _rows(self, question: Json, *path: str) -> list[Json]:
        answer = await self.request("POST", *path, body=msgspec.json.encode(question))
        return [dict(zip(answer["columns"], row, strict=True)) for row in answer["rows"]]

    async def end(self, stream: str) -> Any:
        return await self.request("POST", "streams", stream, "end")

    def tail(self, stream: str, start: int = 0, follow: bool = False) -> AsyncIterator[Json]:
        return self._lines("streams", stream, "events", follow=follow or None, **{"from": start})

    def dead_letters(
        self, run: str | None = None, stream: str | None = None
    ) -> AsyncIterator[Json]:
        return self._lines("dead-letters", run=run, stream=stream)
