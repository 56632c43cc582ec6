"""What the transports over HTTP share: connections, credentials, failures and 202-and-poll."""

import asyncio
import base64
import email.utils
import random
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import aiohttp
import msgspec
from yarl import URL

from headrace_broker.calls import REPLY_BYTES_MAX, Endpoint, Request
from headrace_broker.faults import FailedError, Kind, NeverSentError, broken, failed, too_long
from headrace_broker.secrets import Secrets, names_a_secret
from headrace_dscl.errors import InvalidError

CONNECT_TIMEOUT_S = PROBE_TIMEOUT_S = 3.0
POLL_FIRST_S, POLL_MAX_S = 0.05, 2.0
JSON = {"Content-Type": "application/json"}
KINDS: dict[int, Kind] = {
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
                # such a close looks like a broken one, so let go of them first. There is no limit
                # here, where waiting would use up the timeout: each endpoint has its capacity.
                connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=1.5),
                timeout=aiohttp.ClientTimeout(total=None, sock_connect=CONNECT_TIMEOUT_S),
                cookie_jar=aiohttp.DummyCookieJar(),
            )
            # aiohttp repeats a GET or DELETE whose connection broke. That is a handler's decision.
            self._session._retry_connection = False
        return self._session

    async def close(self) -> None:
        if self._session:
            await self._session.close()


def retry_after_s(text: str) -> float:
    """RFC 9110 allows seconds or a date."""
    with suppress(ValueError, OverflowError):
        date = email.utils.parsedate_tz(text.strip())
        return max(0.0, email.utils.mktime_tz(date) - time.time() if date else float(text))
    return 0.0


class Answer(NamedTuple):
    status: int
    reason: str
    headers: Mapping[str, str]
    body: bytes

    @property
    def retry_after_s(self) -> float:
        return retry_after_s(self.headers.get("Retry-After", ""))

    def failure(self) -> FailedError:
        kind = KINDS.get(self.status, "error")
        text = self.body.decode(errors="replace").strip() or f"{self.status} {self.reason}"
        rest_s = self.retry_after_s if kind == "unavailable" else 0.0
        hint = "give the URL that it redirects to" if 300 <= self.status < 400 else _HINTS[kind]
        return failed(kind, text, hint, self.status, rest_s)

    def json(self) -> Any:
        if not 200 <= self.status < 300:
            raise self.failure()
        return decode(self.body, "reply")


def decode(data: bytes, what: str) -> Any:
    try:
        return msgspec.json.decode(data) if data.strip() else None
    except (ValueError, RecursionError) as error:
        message = f"the {what} is not JSON ({error}): {data[:200].decode(errors='replace')}"
        raise failed("error", message, "answer with one JSON value") from None


def parse(url: str) -> URL:
    with suppress(ValueError):
        if (parsed := URL(url)).scheme in ("http", "https") and parsed.host:
            return parsed
    raise InvalidError("that is not a URL", "write it like http://localhost:8000")


def call_headers(request: Request) -> dict[str, str]:
    return {
        "Idempotency-Key": request.key,
        "traceparent": f"00-{request.trace}-{random.getrandbits(63) + 1:016x}-01",
        "Headrace-Attempt": str(request.attempt),
    }


class Site:
    """A URL and its credentials. They go to no other origin, and are hidden in what comes back."""

    def __init__(
        self,
        client: HttpClient,
        url: str,
        headers: Mapping[str, str] | None = None,
        secrets: Iterable[str] = (),
    ) -> None:
        given, self.client, self.headers = parse(url), client, dict(headers or {})
        hidden = [*secrets, *(v for name, v in given.query.items() if names_a_secret(name))]
        if given.user is not None:
            if "authorization" in map(str.lower, self.headers):
                raise InvalidError(
                    "the URL has a user, and there is an Authorization header", "keep one"
                )
            pair = base64.b64encode(f"{given.user}:{given.password or ''}".encode()).decode()
            self.headers["Authorization"] = f"Basic {pair}"
            hidden += [pair, given.password or given.user]
        self.url, self.secrets = given.with_user(None).with_fragment(None), Secrets(hidden)
        path = self.secrets.hide_text(self.url.raw_path.rstrip("/"))
        self.address = f"{self.url.origin()}{path}"

    def under(self, path: str, base: URL | None = None) -> URL:
        """`path` is encoded already. The site's own query stays."""
        base = base or self.url
        url = base.with_path(base.raw_path.rstrip("/") + path, encoded=True, keep_query=True)
        return url if base is self.url else url.update_query(self.url.query)

    def reveal(self, handle: str) -> URL:
        """A handle under the address, in which a secret part of the path is hidden."""
        real = str(self.url.with_query(None)).rstrip("/")
        is_under = handle.startswith(f"{self.address}/")
        return parse(real + handle.removeprefix(self.address) if is_under else handle)

    def holds(self, url: URL) -> bool:
        return (url.scheme, url.host, url.port) == (self.url.scheme, self.url.host, self.url.port)

    async def fetch(
        self, method: str, url: URL, headers: Mapping[str, str], body: bytes | None = None
    ) -> Answer:
        """One request. No redirect is followed."""
        if self.headers and self.holds(url):
            headers = {**headers, **self.headers}
        try:
            async with self.client.session.request(
                method, url, data=body, headers=headers, allow_redirects=False
            ) as response:
                data = await _read(response)
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            raise NeverSentError(why_not_connected(error)) from None
        except aiohttp.ClientError as error:
            raise broken(type(error).__name__) from None
        except ValueError as error:
            raise failed(
                "rejected", f"the request cannot be made ({type(error).__name__})"
            ) from None
        reason = response.reason or ""
        if self.secrets.values:
            reason, data = self.secrets.hide_text(reason), self.secrets.hide(data)
        return Answer(response.status, reason, response.headers, data)

    async def exchange(
        self, method: str, url: URL, headers: dict[str, str], body: bytes | None
    ) -> Answer:
        """A request, and the polls that a 202 with a Location asks for."""
        answer = await self.fetch(method, url, headers | JSON if body else headers, body)
        if answer.status != 202 or "Location" not in answer.headers:
            return answer
        wait_s = POLL_FIRST_S
        while answer.status in (202, 303) or (answer.status in (429, 503) and answer.retry_after_s):
            url = self._poll_url(url, answer.headers.get("Location", ""))
            await asyncio.sleep(max(answer.retry_after_s, wait_s))
            wait_s = min(wait_s * 2, POLL_MAX_S)
            try:
                answer = await self.fetch("GET", url, headers)
            except NeverSentError as error:
                raise broken(f"while polling: {error}") from None
        return answer

    def _poll_url(self, asked: URL, location: str) -> URL:
        with suppress(ValueError):
            if self.holds(url := asked.join(URL(location))):
                return url.with_user(None).update_query(self.url.query)
        message = "a 202 reply points away from the service"
        raise failed("error", message, "keep Location on the same host")

    def health_url(self, health: str) -> URL:
        """From a URL, or from a path on this site."""
        if not health.startswith(("/", "http://", "https://")):
            raise InvalidError("health is neither a path nor a URL", "write it like /healthz")
        return parse(f"{self.url.origin()}{health}" if health.startswith("/") else health)

    async def probe(self, health: str | None) -> str:
        """What is wrong, if anything."""
        try:
            async with asyncio.timeout(PROBE_TIMEOUT_S):
                if health:
                    answer = await self.fetch("GET", self.health_url(health), {})
                    return "" if answer.status < 400 else f"{answer.status} {answer.reason}"
                transport, _ = await asyncio.get_running_loop().create_connection(
                    asyncio.Protocol, self.url.host or "", self.url.port or 0
                )
                transport.close()
                return ""
        except TimeoutError:
            return f"no answer within {PROBE_TIMEOUT_S:.0f}s"
        except (OSError, UnicodeError, NeverSentError, FailedError) as error:
            return "connection refused" if isinstance(error, ConnectionRefusedError) else str(error)


class HttpEndpoint(Endpoint):
    capacity: int | None = 256

    def __init__(self, site: Site) -> None:
        self.site, self.address = site, site.address


async def _read(response: aiohttp.ClientResponse) -> bytes:
    parts, size, content = [], 0, response.content
    while not content.at_eof():
        parts.append(part := await content.readany())
        if (size := size + len(part)) > REPLY_BYTES_MAX:
            raise too_long(REPLY_BYTES_MAX)
    return b"".join(parts)


def why_not_connected(error: Exception) -> str:
    if not isinstance(error, aiohttp.ClientConnectorError):
        return f"no connection within {CONNECT_TIMEOUT_S:.0f}s"
    refused = isinstance(error.os_error, ConnectionRefusedError)
    return "connection refused" if refused else str(error.os_error)
