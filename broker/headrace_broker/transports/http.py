"""What the transports over HTTP share: connections, credentials, failures and polling.

All requests go through `Site.fetch`, which sorts failures by what the service may have done: a
connection that never opened raises `NeverSentError`, and one that broke is an unanswered failure.
`Response` maps a status to a kind of fault and hides the secrets in the body. `Site.exchange` adds
long-running jobs: after a 202 with a Location, it polls that URL until the result is there.
"""

import asyncio
import base64
import email.utils
import random
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import aiohttp
from yarl import URL

from headrace_broker.backoff import Backoff
from headrace_broker.calls import REPLY_BYTES_MAX, Endpoint, Request
from headrace_broker.faults import (
    FailedError,
    Kind,
    NeverSentError,
    applied,
    broken,
    failed,
    too_long,
    unanswered,
)
from headrace_broker.kit.encoding import decode_reply
from headrace_broker.memory.transfers import FREE_BYTES
from headrace_broker.proxies import proxy_for
from headrace_broker.replies import Replies
from headrace_broker.secrets import Secrets, names_a_secret
from headrace_dscl.errors import InvalidError

CONNECT_TIMEOUT_S = PROBE_TIMEOUT_S = 3.0
_POLL_BACKOFF = Backoff(0.05, 2.0)
JSON = {"Content-Type": "application/json"}
KINDS: dict[int, Kind] = {
    **dict.fromkeys(range(400, 500), "rejected"),
    **dict.fromkeys((401, 403, 407), "denied"),
    **dict.fromkeys((408, 429, 502, 503, 504), "unavailable"),
}
OUTCOME_HEADER = "Headrace-Outcome"
"""With `applied`, a host says that its function succeeded and only the result is at fault."""
_GATEWAY_FAILURES = 502, 504
"""A gateway's connection to the service broke or timed out, perhaps after it had sent the call."""
_REDIRECTS = 301, 302, 303, 307, 308
_KEEP_POLLING = 202, 408, 409, 429, 502, 503, 504
_HINTS = {
    "rejected": "compare the operation and its parameters with what the service takes",
    "denied": "give the service the credentials that it wants",
    "unavailable": "add a <retry> with a backoff, or another endpoint",
    "error": "look in the service's own log",
}


class HttpClient:
    """The connections that all HTTP endpoints share."""

    def __init__(self, replies: Replies) -> None:
        self.replies = replies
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
    """Return the seconds that a Retry-After header asks for, or 0. RFC 9110 also allows a date."""
    with suppress(ValueError, OverflowError):
        date = email.utils.parsedate_tz(text.strip())
        seconds = email.utils.mktime_tz(date) - time.time() if date else float(text)
        return max(0.0, seconds)
    return 0.0


class Response(NamedTuple):
    """A complete HTTP response. Except for `text`, its methods hide the secrets in the body."""

    status: int
    reason: str
    headers: Mapping[str, str]
    body: bytes
    charset: str | None
    secrets: Secrets

    @property
    def is_success(self) -> bool:
        return 200 <= self.status < 300

    @property
    def retry_after_s(self) -> float:
        return retry_after_s(self.headers.get("Retry-After", ""))

    def text(self, errors: str = "strict") -> str:
        """Decode the body, secrets included. Raises `ValueError` or `LookupError`."""
        return self.body.decode(self.charset or "utf-8", errors).removeprefix("\ufeff")

    def message(self) -> str:
        """Return the body as text for a fault's message."""
        try:
            return self.secrets.hide_text(self.text("replace")).strip()
        except ValueError, LookupError:
            return f"{self.status}, in a charset that is not known"

    def failure(self) -> FailedError:
        """Return the failure that this response stands for, by its status."""
        kind = KINDS.get(self.status, "error")
        text = self.message() or f"{self.status} {self.reason}"
        rest_s = self.retry_after_s if kind == "unavailable" else 0.0
        hint = "give the URL that it redirects to" if 300 <= self.status < 400 else _HINTS[kind]
        error = failed(kind, text, hint, self.status, rest_s)
        # A 303 points to the result of a request that has been done.
        if self.status == 303 or self.headers.get(OUTCOME_HEADER) == "applied":
            return applied(error)
        return unanswered(error) if self.status in _GATEWAY_FAILURES else error

    def result(self) -> Any:
        """Return the body's JSON value, or its text if it neither is nor claims to be JSON. Raises
        `FailedError` unless the status is a success and the body can be read.
        """
        if not self.is_success:
            raise self.failure()
        try:
            text = self.text()
        except (ValueError, LookupError) as error:
            raise self._unusable(f"text ({error})", "name its charset in Content-Type") from None
        try:
            return self._hidden(decode_reply(text) if text.strip() else None, text)
        except (ValueError, RecursionError) as error:
            media_type = self.headers.get("Content-Type", "").partition(";")[0].strip().lower()
            if media_type.endswith(("/json", "+json")) or isinstance(error, RecursionError):
                raise self._unusable(f"JSON ({error})", "answer with one JSON value") from None
        return self._hidden(text, text)

    def _hidden(self, value: Any, text: str) -> Any:
        if self.secrets.values and self.secrets.may_be_in(text.encode(errors="replace")):
            return self.secrets.hide_in(value)
        return value

    def _unusable(self, what: str, hint: str) -> FailedError:
        message = self.secrets.hide_text(f"the reply is not {what}")
        return applied(failed("error", f"{message}: {self.message()[:200]}", hint))


def parse(url: str) -> URL:
    """Parse an HTTP or HTTPS URL, or raise `InvalidError`."""
    with suppress(ValueError):
        if (parsed := URL(url)).scheme in ("http", "https") and parsed.host:
            return parsed
    raise InvalidError("that is not a URL", "write it like http://localhost:8000")


def call_headers(request: Request) -> dict[str, str]:
    """Return the headers that identify a call: its idempotency key, trace and attempt."""
    return {
        "Idempotency-Key": request.key,
        "traceparent": f"00-{request.trace}-{random.getrandbits(63) + 1:016x}-01",
        "Headrace-Attempt": str(request.attempt),
    }


class Site:
    """A base URL and its credentials, which are sent to no other origin and hidden in replies."""

    def __init__(
        self,
        client: HttpClient,
        url: str,
        headers: Mapping[str, str] | None = None,
        secrets: Secrets | None = None,
        is_direct: bool = False,
    ) -> None:
        """`is_direct` is for Headrace's own processes, which are never reached through a proxy."""
        given = parse(url)
        self.client = client
        self.headers = dict(headers or {})
        secrets = secrets or Secrets()
        in_query = {name: value for name, value in given.query.items() if names_a_secret(name)}
        hidden = [*secrets.values, *in_query.values()]
        if given.user is not None:
            if "authorization" in map(str.lower, self.headers):
                raise InvalidError(
                    "the URL has a user, and there is an Authorization header", "keep one"
                )
            pair = f"{given.user}:{given.password or ''}"
            encoded = base64.b64encode(pair.encode()).decode()
            self.headers["Authorization"] = f"Basic {encoded}"
            hidden += [encoded, pair, given.password or given.user]
        self.url = given.with_user(None).with_fragment(None)
        self.secrets = Secrets(hidden, [*secrets.names, *in_query])
        self._is_direct = is_direct
        self._proxy = None if is_direct else proxy_for(self.url)
        path = self.secrets.hide_in(self.url.raw_path.rstrip("/"))
        self.address = f"{self.url.origin()}{path}"

    def under(self, path: str, base: URL | None = None) -> URL:
        """Append a percent-encoded path to `base` or to the site's URL, keeping the site's query."""
        base = base or self.url
        url = base.with_path(base.raw_path.rstrip("/") + path, encoded=True, keep_query=True)
        return url if base is self.url else url.update_query(self.url.query)

    def reveal(self, handle: str) -> URL:
        """Return the real URL for a handle, restoring any secret that the address hides in its
        path.
        """
        real = str(self.url.with_query(None)).rstrip("/")
        is_under = handle.startswith(f"{self.address}/")
        return parse(real + handle.removeprefix(self.address) if is_under else handle)

    def is_same_origin(self, url: URL) -> bool:
        return (url.scheme, url.host, url.port) == (self.url.scheme, self.url.host, self.url.port)

    async def fetch(
        self, method: str, url: URL, headers: Mapping[str, str], body: bytes | None = None
    ) -> Response:
        """Make one request, without following redirects.

        Raises `NeverSentError` or `FailedError`.
        """
        is_own = self.is_same_origin(url)
        if self.headers and is_own:
            headers = {**headers, **self.headers}
        try:
            proxy = self._proxy if is_own or self._is_direct else proxy_for(url)
            async with self.client.session.request(
                method, url, data=body, headers=headers, allow_redirects=False, proxy=proxy
            ) as response:
                data = await _read(response, self.client.replies)
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            raise NeverSentError(why_not_connected(error)) from None
        except aiohttp.ClientHttpProxyError as error:
            raise NeverSentError(f"the proxy answers CONNECT with {error.status}") from None
        except aiohttp.ClientError as error:
            raise broken(type(error).__name__) from None
        except InvalidError as error:
            raise NeverSentError(error.message) from None
        except ValueError as error:
            raise failed(
                "rejected", f"the request cannot be made ({type(error).__name__})"
            ) from None
        reason = response.reason or ""
        if self.secrets.values:
            reason = self.secrets.hide_text(reason)
        return Response(
            response.status, reason, response.headers, data, response.charset, self.secrets
        )

    async def exchange(
        self, method: str, url: URL, headers: dict[str, str], body: bytes | None
    ) -> Response:
        """Make a request.

        If it is answered by a 202 with a Location, poll for the final response.
        """
        response = await self.fetch(method, url, headers | JSON if body else headers, body)
        if response.status != 202 or "Location" not in response.headers:
            return response
        response = await self._poll(url, headers, response)
        if response.is_success:
            return response
        error = response.failure()
        if error.fault.kind == "rejected" and response.status not in (404, 405, 410):
            raise error
        # The job was accepted, and this may be a failure of the poll alone.
        raise unanswered(error)

    async def _poll(self, url: URL, headers: dict[str, str], response: Response) -> Response:
        """Poll until there is a final answer. The call's timeout ends an outage that lasts."""
        delays = _POLL_BACKOFF.delays()
        while response.status in _KEEP_POLLING or response.status in _REDIRECTS:
            if response.status == 202 or response.status in _REDIRECTS:
                url = self._poll_url(url, response.headers.get("Location", ""))
            await asyncio.sleep(max(response.retry_after_s, next(delays)))
            try:
                response = await self.fetch("GET", url, headers)
            except (NeverSentError, FailedError) as error:
                if isinstance(error, FailedError) and error.fault.kind != "unavailable":
                    raise unanswered(error) from None
                response = response._replace(status=503, headers={})
        return response

    def _poll_url(self, asked: URL, location: str) -> URL:
        with suppress(ValueError):
            if self.is_same_origin(url := asked.join(URL(location))):
                return url.with_user(None).update_query(self.url.query)
        message = "the job's Location points away from the service"
        raise unanswered(failed("error", message, "keep Location on the same host"))

    def health_url(self, health: str) -> URL:
        """Return the URL of a health check that is given as a URL, or as a path on this site."""
        if not health.startswith(("/", "http://", "https://")):
            raise InvalidError("health is neither a path nor a URL", "write it like /healthz")
        return parse(f"{self.url.origin()}{health}" if health.startswith("/") else health)

    async def probe(self, health: str | None) -> str:
        """GET the health URL, or without one connect to the port. Return what is wrong, or ""."""
        try:
            async with asyncio.timeout(PROBE_TIMEOUT_S):
                if health:
                    response = await self.fetch("GET", self.health_url(health), {})
                    return "" if response.status < 400 else f"{response.status} {response.reason}"
                if self._proxy:
                    return ""  # Only the proxy can reach its port.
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
    """The base class of the endpoints that are reached through a `Site`."""

    capacity: int | None = 256
    may_only_acknowledge = True

    def __init__(self, site: Site) -> None:
        self.site = site
        self.address = site.address


async def _read(response: aiohttp.ClientResponse, replies: Replies) -> bytes:
    """Read a response's body, up to the limit on replies."""
    content = response.content
    if content.is_eof() and content.total_bytes <= FREE_BYTES:
        return content.read_nowait()
    body = await replies.read(content.readany)
    if body is None:
        error = too_long(REPLY_BYTES_MAX)
        raise applied(error) if response.status < 300 else error
    return body


def why_not_connected(error: Exception) -> str:
    """Describe a failure to connect, or a timeout in connecting, for a message."""
    if not isinstance(error, aiohttp.ClientConnectorError):
        return f"no connection within {CONNECT_TIMEOUT_S:.0f}s"
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        why = getattr(error.certificate_error, "verify_message", error.certificate_error)
        return f"its certificate is refused: {why}; SSL_CERT_FILE names the authorities to trust"
    if isinstance(error.os_error, ConnectionRefusedError):
        why = "connection refused"
    else:
        why = str(error.os_error) or "the connection was closed in the TLS handshake"
    return f"the proxy: {why}" if isinstance(error, aiohttp.ClientProxyConnectionError) else why
