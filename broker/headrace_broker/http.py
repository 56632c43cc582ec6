"""Services over plain HTTP and JSON."""

import asyncio
import random
from typing import Any
from urllib.parse import quote

import aiohttp
import msgspec
from yarl import URL

from headrace_broker.calls import Request
from headrace_broker.faults import FailedError, Fault, Kind, NeverSentError, failed

REPLY_BYTES_MAX = 64 * 2**20
CONNECT_TIMEOUT_S = 3.0
POLL_FIRST_S, POLL_MAX_S = 0.05, 2.0
_KINDS: dict[int, Kind] = {
    **dict.fromkeys(range(400, 500), "rejected"),
    **dict.fromkeys((401, 403), "denied"),
    **dict.fromkeys((429, 502, 503, 504), "unavailable"),
}
_HINTS = {
    "rejected": "compare the operation and its parameters with what the service takes",
    "denied": "give the service the credentials that it wants",
    "unavailable": "add a <retry> with a backoff, or another endpoint",
    "error": "look in the service's own log",
}


class HttpClient:
    """The connections that all HTTP endpoints share."""

    def __init__(self) -> None:
        self._session: aiohttp.ClientSession | None = None

    @property
    def session(self) -> aiohttp.ClientSession:
        if self._session is None:
            self._session = aiohttp.ClientSession(
                # Servers close idle connections, Node and uvicorn after 5 s. A call that crosses
                # such a close looks like a broken one, so let go of them first.
                connector=aiohttp.TCPConnector(limit=512, keepalive_timeout=1.5),
                timeout=aiohttp.ClientTimeout(total=None, sock_connect=CONNECT_TIMEOUT_S),
                cookie_jar=aiohttp.DummyCookieJar(),
            )
            # aiohttp repeats a GET or DELETE whose connection broke. That is a handler's decision.
            self._session._retry_connection = False
        return self._session

    async def close(self) -> None:
        if self._session:
            await self._session.close()


class HttpEndpoint:
    def __init__(self, url: str, client: HttpClient) -> None:
        try:
            self._url = URL(url)
        except ValueError:
            self._url = URL()
        if self._url.scheme not in ("http", "https") or not self._url.host:
            raise failed("rejected", "that is not a URL", "write it like http://localhost:8000")
        self._client = client
        # The address goes into messages and the store, so it has no password and no query.
        self.address = str(self._url.with_user(None).with_query(None)).rstrip("/")

    async def send(self, request: Request, instance: str | None) -> Any:
        name = quote(request.operation, safe="")
        method, path = {
            "invoke": ("POST", f"/{name}"),
            "create": ("POST", "/instances"),
            "query": ("GET", f"/sde/{name}"),
            "destroy": ("DELETE", ""),
        }[request.verb]
        url = self._url.with_path(
            self._url.raw_path.rstrip("/") + path, encoded=True, keep_query=True
        )
        headers = {
            "Idempotency-Key": request.key,
            "traceparent": f"00-{request.trace}-{random.getrandbits(63) + 1:016x}-01",
        }
        body = None
        if method == "POST":
            rows = {"rows": msgspec.Raw(await request.rows.json())} if request.rows else {}
            body = msgspec.json.encode(rows | request.parameters)
        reply = await self._exchange(method, url, headers, body)
        if request.verb == "destroy" or not reply.strip():
            result = None
        else:
            try:
                result = msgspec.json.decode(reply)
            except (ValueError, RecursionError) as error:
                message = f"the reply is not JSON ({error}): {reply[:200].decode(errors='replace')}"
                raise failed("error", message, "answer with one JSON value") from None
        if request.verb != "create":
            return result
        if not isinstance(result, dict) or not isinstance(result.get("handle"), str):
            raise failed("error", "the factory's reply has no handle", 'answer {"handle": "<URL>"}')
        return (
            self.address + result["handle"]
            if result["handle"].startswith("/")
            else result["handle"]
        )

    async def _exchange(
        self, method: str, url: URL, headers: dict[str, str], body: bytes | None
    ) -> bytes:
        sent, wait_s = False, POLL_FIRST_S
        while True:
            try:
                async with self._client.session.request(
                    method,
                    url,
                    data=body,
                    headers=headers | {"Content-Type": "application/json"} if body else headers,
                    allow_redirects=False,
                ) as response:
                    reply = await _read(response)
            except aiohttp.ClientError as error:
                if not sent and isinstance(
                    error, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError
                ):
                    raise NeverSentError(_why_not_connected(error)) from None
                message = f"the connection broke ({type(error).__name__})"
                raise FailedError(
                    Fault(
                        "unavailable",
                        message,
                        "add a <retry>, if the call is safe to repeat",
                        unanswered=True,
                    )
                ) from None
            if not 200 <= response.status < 300:
                kind = _KINDS.get(response.status, "error")
                text = (
                    reply.decode(errors="replace").strip() or f"{response.status} {response.reason}"
                )
                raise FailedError(
                    msgspec.structs.replace(
                        failed(kind, text, _HINTS[kind]).fault, status=response.status
                    )
                )
            if response.status != 202 or not (sent or "Location" in response.headers):
                return reply
            url = self._poll_url(url, response.headers.get("Location", ""))
            method, body, sent = "GET", None, True
            await asyncio.sleep(wait_s)
            wait_s = min(wait_s * 2, POLL_MAX_S)

    def _poll_url(self, asked: URL, location: str) -> URL:
        try:
            url = asked.join(URL(location))
            if url.origin() == self._url.origin():
                return (
                    url.with_user(self._url.user).with_password(self._url.password)
                    if self._url.user
                    else url
                )
        except ValueError:
            pass
        raise failed(
            "error", "a 202 reply points away from the service", "keep Location on the same host"
        )


async def _read(response: aiohttp.ClientResponse) -> bytes:
    parts, size = [], 0
    async for part in response.content.iter_any():
        parts.append(part)
        size += len(part)
        if size > REPLY_BYTES_MAX:
            raise failed(
                "error",
                f"the reply is over {REPLY_BYTES_MAX >> 20} MiB",
                "lower maxRows, or answer with less",
            )
    return b"".join(parts)


def _why_not_connected(error: aiohttp.ClientError) -> str:
    if not isinstance(error, aiohttp.ClientConnectorError):
        return f"no connection within {CONNECT_TIMEOUT_S:.0f}s"
    refused = isinstance(error.os_error, ConnectionRefusedError)
    return "connection refused" if refused else str(error.os_error)
