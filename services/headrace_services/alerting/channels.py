"""The ways out: what a kind of channel sends, and its usual pace. No message of theirs holds a URL."""

import base64
import email.utils
import hmac
import re
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from http.client import responses
from pathlib import Path
from typing import ClassVar

import aiohttp
import msgspec
import xxhash
from yarl import URL

from headrace_broker.config import Secret
from headrace_broker.faults import FailedError, broken, failed
from headrace_broker.proxies import proxy_for
from headrace_broker.transports.http import KINDS, parse, retry_after_s, why_not_connected
from headrace_dscl.durations import format_duration, parse_duration
from headrace_dscl.errors import InvalidError
from headrace_dscl.messages import VALUE_CHARS_MAX
from headrace_dscl.values import format_time
from headrace_services.alerting.config import ChannelConfig, Kind
from headrace_services.alerting.records import Notice

_ALERTS_PATH = "/api/v2/alerts"
_LASTS_S, _NOTICE_LASTS_S = 86_400, 300
_SKEW_S = 10.0
"""Alertmanager ignores a resolve whose end, by its own clock, is yet to come."""
_TIMEOUT_S = 15.0
"""The least that Standard Webhooks recommends."""
_IDLE_S = 1.5
"""Servers close idle connections, some after 5 s, and a request that crosses the close would fail."""
_REPLY_BYTES_MAX = 2**16


class Channel:
    kind: ClassVar[Kind]
    wait_s = every_s = remind_s = 0.0
    concurrency = 1
    backoff_s = 0.25
    """After a first failure."""
    room = 1
    """For how much `weight` one message has room."""
    merges = False
    """All that waits for one subject goes at once, and one that keeps changing waits longer."""
    must_remind = False
    """The other side forgets an alert unless it is repeated."""

    def __init__(self, config: ChannelConfig) -> None:
        self.wait_s, self.every_s, self.remind_s = (
            usual if given is None else parse_duration(given)
            for given, usual in (
                (config.wait, self.wait_s),
                (config.every, self.every_s),
                (config.remind, self.remind_s),
            )
        )
        self.concurrency, self.group_by = config.concurrency or self.concurrency, config.group_by

    def weight(self, notices: Sequence[Notice]) -> int:
        return 1

    async def send(self, subjects: Sequence[Sequence[Notice]]) -> None:
        """One message. Raises `FailedError`."""
        raise NotImplementedError

    async def close(self) -> None:
        """Let go of its connections."""


class _HttpChannel(Channel):
    """A channel that POSTs JSON to one URL."""

    def __init__(self, config: ChannelConfig, url: URL, headers: Mapping[str, str]) -> None:
        super().__init__(config)
        self._url = url.with_user(None)
        self._proxy = proxy_for(url)
        usual = {"user-agent": "Headrace", "content-type": "application/json"}
        given = {name.lower() for name in headers}
        self._headers = {name: usual[name] for name in usual.keys() - given} | dict(headers)
        self._session: aiohttp.ClientSession | None = None

    async def _post(self, headers: Mapping[str, str], body: bytes) -> Mapping[str, str]:
        """Return the headers of a 2xx reply. Raises `FailedError`."""
        if self._session is None:
            self._session = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_IDLE_S),
                timeout=aiohttp.ClientTimeout(total=_TIMEOUT_S),
                cookie_jar=aiohttp.DummyCookieJar(),
                auto_decompress=False,
            )
        try:
            # As the session's own headers, credentials would go to the proxy too.
            async with self._session.post(
                self._url,
                data=body,
                headers={**self._headers, **headers},
                proxy=self._proxy,
                allow_redirects=False,
            ) as reply:
                # The body is read only so that the connection can be used again.
                with suppress(aiohttp.ClientError, TimeoutError):
                    await reply.content.read(_REPLY_BYTES_MAX)
        except (aiohttp.ClientError, TimeoutError) as error:
            raise _failure(error) from None
        if reply.status >= 300:
            said = f"it answered {reply.status} {responses.get(reply.status, '')}".strip()
            wait_s = retry_after_s(reply.headers.get("Retry-After", ""))
            raise failed(KINDS.get(reply.status, "error"), said, "", reply.status, wait_s)
        return reply.headers

    async def close(self) -> None:
        if self._session:
            await self._session.close()


def _failure(error: Exception) -> FailedError:
    """Describe an error of aiohttp's without its own words, which hold the URL."""
    match error:
        case TimeoutError():
            return failed("timeout", f"no answer within {format_duration(_TIMEOUT_S)}")
        case aiohttp.ClientHttpProxyError():
            return failed("unavailable", f"the proxy answered {error.status}")
        case aiohttp.ClientConnectorError():
            return failed("unavailable", f"cannot connect ({why_not_connected(error)})")
        case aiohttp.ClientResponseError():
            return failed("error", "its answer is not HTTP")
        case _:
            return broken(type(error).__name__)


class Webhook(_HttpChannel):
    """As in Standard Webhooks."""

    kind, concurrency = "webhook", 32

    def __init__(
        self, config: ChannelConfig, url: URL, headers: Mapping[str, str], keys: Sequence[bytes]
    ) -> None:
        super().__init__(config, url, headers)
        self._keys = keys

    async def send(self, subjects: Sequence[Sequence[Notice]]) -> None:
        ((notice,),) = subjects
        body = msgspec.json.encode(notice.event)
        if notice.is_reminder:
            body = body[:-1] + b',"reminder":true}'
        timestamp = str(int(time.time()))
        headers = {"webhook-id": notice.id, "webhook-timestamp": timestamp}
        if self._keys:
            signed = f"{notice.id}.{timestamp}.".encode() + body
            digests = (hmac.digest(key, signed, "sha256") for key in self._keys)
            headers["webhook-signature"] = " ".join(
                f"v1,{base64.b64encode(digest).decode()}" for digest in digests
            )
        await self._post(headers, body)


class Alertmanager(_HttpChannel):
    """It keeps alerts in memory alone, and takes one whose end has come for resolved.

    It judges that by its own clock, so ends are given by the `Date` of its last reply.
    """

    kind, room, remind_s, must_remind = "alertmanager", 500, 60.0, True
    _offset_s: float | None = None
    """Its clock, less our monotonic one."""

    async def send(self, subjects: Sequence[Sequence[Notice]]) -> None:
        assumed_s = self._offset_s or time.time() - time.monotonic()
        self._offset_s = await self._post_alerts(subjects, assumed_s)
        if abs(self._offset_s - assumed_s) > _SKEW_S / 2:
            await self._post_alerts(subjects, self._offset_s)

    async def _post_alerts(self, subjects: Sequence[Sequence[Notice]], offset_s: float) -> float:
        """Post them with that offset, and return the one that the reply shows."""
        now = time.monotonic() + offset_s
        alerts = [_posted(notice, now) for (notice,) in subjects]
        reply = await self._post({}, msgspec.json.encode(alerts))
        date = email.utils.parsedate_tz(reply.get("Date", ""))
        return email.utils.mktime_tz(date) - time.monotonic() if date else offset_s


def _labels(notice: Notice) -> dict[str, str]:
    """The labels, by which Alertmanager tells alerts apart."""
    event = notice.event
    labels = {"alertname": event.name, "severity": event.severity, "document": notice.document}
    if notice.run:
        labels["run"] = notice.run
    if event.state == "notice":
        labels["notice"] = event.id
    values = {name: event.column(name) for name in event.key}
    # An empty label is the same as none, which stands for null, and a long value has been cut.
    if any(v is not None and not 0 < len(v) < VALUE_CHARS_MAX for v in values.values()):
        labels["key_hash"] = xxhash.xxh3_64_hexdigest(msgspec.json.encode(event.key))
    for name, value in values.items():
        label = re.sub("[^A-Za-z0-9_]", "_", name)
        while label in labels or not label[0].isalpha():
            label = f"key_{label}"
        labels[label] = value or ""
    return labels


def _posted(notice: Notice, now: float) -> dict[str, object]:
    event = notice.event
    lasts_s = {"firing": _LASTS_S, "notice": _NOTICE_LASTS_S}.get(event.state, -_SKEW_S)
    return {
        "labels": _labels(notice),
        "annotations": {"summary": event.message, "id": event.id, "time": event.time},
        "startsAt": format_time(min(notice.since, now, now + lasts_s)),
        "endsAt": format_time(now + lasts_s),
    }


def open_channel(config: ChannelConfig, folder: Path) -> Channel:
    """Raises `InvalidError`."""

    def value(given: str | Secret) -> str:
        return given if isinstance(given, str) else given.prefix + given.reveal(folder)

    url, kind = value(config.url), config.kind
    if not kind and url.partition("?")[0].endswith(_ALERTS_PATH):
        kind = "alertmanager"
    # Apprise knows the https:// URLs that Slack, Discord and their like give out.
    if kind == "apprise" or not (kind or url.startswith("http://") or config.secret):
        from headrace_services.alerting.chat import Chat, recognise
        from headrace_services.alerting.paging import Pager, keeps_incidents

        if service := recognise(url):
            if config.secret or config.headers:
                raise InvalidError("only a webhook has a secret or headers", "remove them")
            return (Pager if keeps_incidents(service) else Chat)(config, url, service)
        if kind or not url.startswith("https://"):
            raise InvalidError(
                "Apprise cannot use its url", "compare it with Apprise's list of services"
            )
    if config.group_by:
        raise InvalidError("only chat and mail are grouped", "remove group_by")
    headers = {name: value(given) for name, given in config.headers.items()}
    if not all(text.isascii() and text.isprintable() for pair in headers.items() for text in pair):
        raise InvalidError("a header cannot be sent", "keep it to one line of ASCII")
    if (parsed := parse(url)).user is not None:
        pair = f"{parsed.user}:{parsed.password or ''}"
        headers["Authorization"] = f"Basic {base64.b64encode(pair.encode()).decode()}"
    if kind == "alertmanager":
        path = parsed.raw_path.rstrip("/").removesuffix(_ALERTS_PATH) + _ALERTS_PATH
        return Alertmanager(config, parsed.with_path(path, encoded=True, keep_query=True), headers)
    return Webhook(config, parsed, headers, [_signing_key(value(given)) for given in config.keys])


def _signing_key(secret: str) -> bytes:
    text = secret.removeprefix("whsec_").rstrip("=")
    try:
        return base64.b64decode(text + "=" * (-len(text) % 4), validate=True)
    except ValueError:
        hint = "make one with: echo whsec_$(openssl rand -base64 32)"
        raise InvalidError("its secret is not whsec_ and base64", hint) from None
