"""The Python client of the HTTP API.

`Client.open` and `Client.request` reach any route by its path. The other methods are shorthands
for the routes that programs use most, and return the dictionaries that `headrace.schemas` defines.
"""

import asyncio
import io
import ipaddress
import os
import random
import time
from collections.abc import AsyncIterator, Collection, Iterable, Mapping
from contextlib import asynccontextmanager
from decimal import Decimal
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, Self
from urllib.parse import quote, urlsplit

import aiohttp
import msgspec
import platformdirs
from yarl import URL

from headrace.language import UsageError
from headrace.schemas.common import Row
from headrace.schemas.documents import ApplyResult
from headrace.schemas.services import Registered
from headrace.schemas.streams import DeadLetter, Ended, QueryResult
from headrace.text import UnparsedValue
from headrace_broker.kit import frames, wire

if TYPE_CHECKING:  # These import the engine, which a client does without.
    from headrace.schemas.runs import RunPage, RunSummary, Signalled
    from headrace_engine.workflow.view import RunView
    from headrace_services.ingest.stream_writer import Receipt

DEFAULT_URL = "http://127.0.0.1:7411"
_SHORTAGE_PATIENCE_S = 60.0


class ArrowTable(Protocol):
    """A table of Arrow, or a data frame of pandas or Polars."""

    def __arrow_c_stream__(self, requested_schema: Any = None) -> object: ...


def _as_body(events: Any) -> tuple[bytes, str]:
    """Encode events, and name the media type. It is Arrow if JSON would round a `Decimal`."""
    table = frames.as_table(events)
    if table is None:
        rows = list(events)
        decimals: list[Decimal] = []
        body = msgspec.json.Encoder(decimal_format=decimals.append).encode_lines(rows)
        if not decimals:
            return body, "application/x-ndjson; charset=utf-8"
        table = frames.convert(msgspec.to_builtins(rows, builtin_types=[Decimal]), "pyarrow")
    return bytes(wire.pack(table)), "application/vnd.apache.arrow.stream"


class ApiError(Exception):
    """The server has refused a request.

    `status` is the HTTP status, and `problem` is the RFC 9457 object of the response. `code` is a
    stable name for the kind of error, such as `not_found`: decide by it, and not by the message.
    The code is `unexpected_response` if the response has none, as when it comes from a proxy.
    """

    def __init__(self, status: int, problem: dict[str, Any]) -> None:
        super().__init__(problem["detail"])
        self.status = status
        self.problem = problem
        self.code: str = problem.get("code", "unexpected_response")


def token_file(port: int) -> Path:
    """Return the file in which a server on this port leaves a token for local clients."""
    return platformdirs.user_state_path("headrace") / f"token-{port}"


def is_loopback(url: str) -> bool:
    try:
        name = urlsplit(url).hostname or ""
        return name == "localhost" or ipaddress.ip_address(name).is_loopback
    except ValueError:
        return False


def check_server_url(url: str, given_as: str) -> None:
    """Refuse a URL that could hold a credential, since messages and logs show a server's URL.

    The error does not quote the URL, which may be a sign-in link or the URL of a store.
    """
    if not url.lower().startswith(("http://", "https://")) or any(mark in url for mark in "@?#"):
        raise UsageError(
            f"{given_as} must be like {DEFAULT_URL}, with no user, password, query or fragment"
        )


def _local_token(url: str) -> str:
    """Return the token that a server on this machine has left, or "". No other host is sent it."""
    if not is_loopback(url):
        return ""
    try:
        return token_file(urlsplit(url).port or 0).read_text()
    except ValueError, OSError:
        return ""


def endpoint_id(url: str) -> str:
    """Return the default id of the endpoint at a URL."""
    return url.partition("://")[2].strip("/").replace("/", "-") or url


def _value_parameters(values: Mapping[str, Any] | None) -> dict[str, Any]:
    """Return the query parameters that give these values to a document's variables."""
    as_text = []
    as_json = []
    for name, value in (values or {}).items():
        if isinstance(value, UnparsedValue):
            as_text.append(f"{name}={value}")
        else:
            as_json.append(f"{name}={msgspec.json.encode(value).decode()}")
    return {"set": as_text, "set_json": as_json}


def _query_pairs(query: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Flatten query parameters. A list repeats its name, and None leaves the parameter out."""
    pairs = []
    for name, given in query.items():
        values = given if isinstance(given, list | tuple) else [given]
        for value in values:
            if isinstance(value, bool):
                pairs.append((name, str(value).lower()))
            elif value is not None:
                pairs.append((name, str(value)))
    return pairs


def _payload(body: bytes | str | None) -> aiohttp.Payload | None:
    if not body:
        return None
    if isinstance(body, str):
        body = body.encode()
    return aiohttp.BytesIOPayload(io.BytesIO(body))


class Client:
    """A connection to a server, for use in `async with`.

    The URL and the token default to HEADRACE_URL and HEADRACE_TOKEN. A method that takes a run
    accepts the run's id or its document's name. A `key` is sent as the request's Idempotency-Key.
    `shorten` names the streams whose retention a document may shorten, and `force` allows what
    would double a pipeline's output. A request that the server refuses raises `ApiError`.
    One that is refused because the server's memory is short is first repeated for a minute.
    """

    def __init__(self, url: str | None = None, token: str | None = None) -> None:
        self.url = (url or os.environ.get("HEADRACE_URL") or DEFAULT_URL).rstrip("/")
        check_server_url(self.url, "the server's URL" if url else "HEADRACE_URL")
        self._token = token or os.environ.get("HEADRACE_TOKEN") or _local_token(self.url)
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
        """Send a request, and yield the response unread. `path` is the parts after `/v1`."""
        parts = [quote(part, safe="") for part in path]
        url = URL("/".join([self.url, "v1", *parts]), encoded=True).with_query(_query_pairs(query))
        headers = {"Content-Type": media_type}
        if key:
            headers["Idempotency-Key"] = key
        give_up_at = time.monotonic() + _SHORTAGE_PATIENCE_S
        while True:
            async with await self._send(method, url, body, headers) as response:
                if response.status < 300:
                    yield response
                    return
                error = ApiError(response.status, await self._read_problem(response))
            if error.code != "memory_short" or time.monotonic() >= give_up_at:
                raise error
            # The request has had no effect. Jitter keeps refused clients from returning together.
            await asyncio.sleep(int(response.headers.get("Retry-After", 1)) * random.uniform(1, 2))

    async def _send(
        self, method: str, url: URL, body: bytes | str | None, headers: dict[str, str]
    ) -> aiohttp.ClientResponse:
        try:
            return await self._session.request(
                method, url, data=_payload(body), headers=headers, allow_redirects=False
            )
        except aiohttp.ClientResponseError:
            # The repr of that error has the request's headers, and so the token.
            raise aiohttp.ClientConnectionError("its answer is not HTTP") from None

    async def _read_problem(self, response: aiohttp.ClientResponse) -> dict[str, Any]:
        if response.content_type != "application/problem+json":
            return {"detail": f"{self.url} answered {response.status}"}
        problem: dict[str, Any] = msgspec.json.decode(await response.read())
        return problem

    async def request(self, method: str, *path: str, **options: Any) -> Any:
        """Send a request as `open` does, and return its JSON response, or None if it has none."""
        async with self.open(method, *path, **options) as response:
            return msgspec.json.decode(await response.read() or b"null")

    async def _lines(self, *path: str, **query: Any) -> AsyncIterator[Any]:
        """Yield each record of a JSON Lines response as it arrives."""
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
        shorten: Collection[str] = (),
        force: bool = False,
    ) -> RunView:
        """Make a new run of a document. `name` names a document that has no name."""
        run: RunView = await self.request(
            "POST",
            "runs",
            body=document,
            media_type="application/xml",
            key=key,
            **_value_parameters(values),
            start=start,
            wait=wait,
            name=name,
            shorten=[*shorten],
            force=force or None,
        )
        return run

    async def apply(
        self,
        name: str,
        document: str | bytes,
        values: Mapping[str, Any] | None = None,
        *,
        reset: Collection[str] = (),
        shorten: Collection[str] = (),
        force: bool = False,
        dry_run: bool = False,
    ) -> ApplyResult:
        """Start or schedule the document of this name, or change its run."""
        result: ApplyResult = await self.request(
            "PUT",
            "documents",
            name,
            body=document,
            media_type="application/xml",
            **_value_parameters(values),
            reset=[*reset],
            shorten=[*shorten],
            force=force or None,
            dry_run=dry_run,
        )
        return result

    async def change(
        self,
        run: str,
        document: str | bytes | None = None,
        values: Mapping[str, Any] | None = None,
        *,
        reset: Collection[str] = (),
        shorten: Collection[str] = (),
        force: bool = False,
    ) -> RunView:
        """Give a run that is not running a new document, new values, or both."""
        changed: RunView = await self.request(
            "PUT",
            "runs",
            run,
            "document",
            body=document,
            media_type="application/xml",
            **_value_parameters(values),
            reset=[*reset],
            shorten=[*shorten],
            force=force or None,
        )
        return changed

    async def rerun(
        self,
        run: str,
        document: str | bytes | None = None,
        values: Mapping[str, Any] | None = None,
        *,
        again: Collection[str] = (),
        wait: str | None = None,
        force: bool = False,
    ) -> RunView:
        """Make a new run that reuses each result whose inputs are unchanged, but those in `again`."""
        new_run: RunView = await self.request(
            "POST",
            "runs",
            run,
            "rerun",
            body=document,
            media_type="application/xml",
            **_value_parameters(values),
            again=[*again],
            wait=wait,
            force=force or None,
        )
        return new_run

    async def run(self, run: str, wait: str | None = None) -> RunView:
        """Return a run. With `wait`, first wait at most that long for it to be at rest."""
        found: RunView = await self.request("GET", "runs", run, wait=wait)
        return found

    async def runs(
        self, name: str | None = None, state: str | None = None, parent: str | None = None
    ) -> AsyncIterator[RunSummary]:
        """Yield the runs that match, newest first."""
        before: str | None = None
        while True:
            page: RunPage = await self.request(
                "GET", "runs", name=name, state=state, parent=parent, before=before
            )
            for run in page["runs"]:
                yield run
            before = page["next"]
            if not before:
                return

    async def command(
        self, run: str, command: str, wait: str | None = None, *, force: bool = False
    ) -> RunView:
        """Give a run the command `start`, `stop`, `resume` or `cancel`."""
        commanded: RunView = await self.request(
            "POST", "runs", run, command, wait=wait, force=force or None
        )
        return commanded

    async def signal(
        self, run: str, name: str, value: Any = None, *, key: str | None = None
    ) -> Signalled:
        """Send a signal to a run."""
        signalled: Signalled = await self.request(
            "POST", "runs", run, "signals", name, body=msgspec.json.encode(value), key=key
        )
        return signalled

    async def register(
        self, service: str, endpoint: str, url: str, ttl: str | None = None, **more: Any
    ) -> Registered:
        """Register an endpoint. `more` may hold `health`, `labels`, `capacity` and `load`."""
        registered: Registered = await self.request(
            "PUT",
            "services",
            service,
            "endpoints",
            endpoint,
            body=msgspec.json.encode({"url": url, "ttl": ttl, **more}),
        )
        return registered

    async def publish(
        self,
        stream: str,
        events: Iterable[Mapping[str, Any]] | Mapping[str, Any] | ArrowTable,
        *,
        key: str | None = None,
    ) -> Receipt:
        """Store one event or many in a stream. A data frame keeps the types of its columns."""
        body, media_type = _as_body([events] if isinstance(events, Mapping) else events)
        receipt: Receipt = await self.request(
            "POST", "streams", stream, "events", body=body, media_type=media_type, key=key
        )
        return receipt

    async def query(self, sql: str, **variables: Any) -> list[Row]:
        """Return the rows of one SELECT. `$name` in the SQL stands for the variable `name`."""
        return await self._rows({"sql": sql, "variables": variables}, "query")

    async def cube(
        self, name: str, *by: str, where: str | None = None, pivot: str | None = None
    ) -> list[Row]:
        """Return a cube's cells, grouped by the levels in `by`."""
        return await self._rows({"by": by, "where": where, "pivot": pivot}, "cubes", name, "query")

    async def _rows(self, question: dict[str, Any], *path: str) -> list[Row]:
        result: QueryResult = await self.request("POST", *path, body=msgspec.json.encode(question))
        return [dict(zip(result["columns"], row, strict=True)) for row in result["rows"]]

    async def end(self, stream: str) -> Ended:
        """Say that a stream will get no more events."""
        ended: Ended = await self.request("POST", "streams", stream, "end")
        return ended

    def tail(self, stream: str, start: int = 0, follow: bool = False) -> AsyncIterator[Row]:
        """Yield a stream's events from the offset `start`; with `follow`, until the stream ends."""
        return self._lines("streams", stream, "events", follow=follow or None, **{"from": start})

    def dead_letters(
        self, run: str | None = None, stream: str | None = None
    ) -> AsyncIterator[DeadLetter]:
        """Yield the dead letters that have been neither replayed nor discarded."""
        return self._lines("dead-letters", run=run, stream=stream)
