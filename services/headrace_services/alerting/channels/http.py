"""The channels that POST JSON themselves: signed webhooks, and Prometheus Alertmanager."""

import base64
import email.utils
import hmac
import re
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from http.client import responses

import aiohttp
import msgspec
import xxhash
from yarl import URL

from headrace_broker.faults import FailedError, broken, failed
from headrace_broker.proxies import proxy_for
from headrace_broker.transports.http import KINDS, retry_after_s, why_not_connected
from headrace_dscl import decimals
from headrace_dscl.durations import format_duration
from headrace_dscl.messages import VALUE_CHARS_MAX
from headrace_dscl.values import format_time
from headrace_services.alerting.channels.base import Channel, Message
from headrace_services.alerting.config import ChannelConfig
from headrace_services.alerting.records import Notice

_SKEW_S = 10.0
"""A resolve ends this long ago, as Alertmanager ignores one whose end is yet to come by its clock."""
_ENDS_IN_S = {"firing": 86_400, "notice": 300}
"""By an event's state: how long Alertmanager is to keep the alert if it hears no more."""
_TIMEOUT_S = 15.0
"""The least that Standard Webhooks recommends."""
_IDLE_S = 1.5
"""Servers close idle connections, some after 5 s, and a request that crosses the close would fail."""
_REPLY_BYTES_MAX = 2**16
_DEFAULT_HEADERS = {"user-agent": "Headrace", "content-type": "application/json"}


class _HttpChannel(Channel):
    """A channel that POSTs JSON to one URL."""

    def __init__(self, config: ChannelConfig, url: URL, headers: Mapping[str, str]) -> None:
        super().__init__(config)
        self._url = url.with_user(None)
        self._proxy = proxy_for(url)
        given = {name.lower() for name in headers}
        defaults = {name: value for name, value in _DEFAULT_HEADERS.items() if name not in given}
        self._headers = defaults | dict(headers)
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
                if not reply.content.at_eof():
                    with suppress(aiohttp.ClientError, TimeoutError):
                        await reply.content.read(_REPLY_BYTES_MAX)
        except (aiohttp.ClientError, TimeoutError) as error:
            raise _failure(error) from None
        if reply.status >= 300:
            problem = f"it answered {reply.status} {responses.get(reply.status, '')}".strip()
            wait_s = retry_after_s(reply.headers.get("Retry-After", ""))
            raise failed(KINDS.get(reply.status, "error"), problem, "", reply.status, wait_s)
        return reply.headers

    async def close(self) -> None:
        if self._session:
            await self._session.close()


def _failure(error: Exception) -> FailedError:
    """Describe an error of aiohttp's without quoting its message, which contains the URL."""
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
    """Sends each notice as one request, signed as Standard Webhooks specifies."""

    kind = "webhook"
    concurrency = 32

    def __init__(
        self, config: ChannelConfig, url: URL, headers: Mapping[str, str], keys: Sequence[bytes]
    ) -> None:
        super().__init__(config, url, headers)
        # Copying a keyed HMAC takes a third of the time of making a new one.
        self._signers = [hmac.new(key, digestmod="sha256") for key in keys]

    async def send(self, message: Message) -> None:
        ((notice,),) = message
        body = decimals.encode(notice.event)
        if notice.is_reminder:
            body = body[:-1] + b',"reminder":true}'
        timestamp = str(int(time.time()))
        headers = {"webhook-id": notice.id, "webhook-timestamp": timestamp}
        if self._signers:
            headers["webhook-signature"] = self._sign(f"{notice.id}.{timestamp}.".encode() + body)
        await self._post(headers, body)

    def _sign(self, content: bytes) -> str:
        """Return a signature for each key, so that a receiver can change keys without a gap."""
        signatures = []
        for keyed in self._signers:
            signer = keyed.copy()
            signer.update(content)
            signatures.append(f"v1,{base64.b64encode(signer.digest()).decode()}")
        return " ".join(signatures)


class Alertmanager(_HttpChannel):
    """Forwards alerts to Prometheus Alertmanager.

    Alertmanager keeps alerts only in memory, so they are repeated. It takes an alert for resolved
    once `endsAt` has passed by its own clock, so times are given by the `Date` of its last reply.
    """

    kind = "alertmanager"
    capacity = 500
    remind_s = 60.0
    must_remind = True
    _offset_s: float | None = None
    """The time by Alertmanager's clock, minus the time by this process's monotonic clock."""

    async def send(self, message: Message) -> None:
        assumed_s = self._offset_s or time.time() - time.monotonic()
        self._offset_s = await self._post_alerts(message, assumed_s)
        if abs(self._offset_s - assumed_s) > _SKEW_S / 2:
            await self._post_alerts(message, self._offset_s)

    async def _post_alerts(self, message: Message, offset_s: float) -> float:
        """Post the alerts with that clock offset, and return the offset that the reply shows."""
        now = time.monotonic() + offset_s
        alerts = [_postable(notice, now) for (notice,) in message]
        reply = await self._post({}, msgspec.json.encode(alerts))
        date = email.utils.parsedate_tz(reply.get("Date", ""))
        return email.utils.mktime_tz(date) - time.monotonic() if date else offset_s


class _PostableAlert(msgspec.Struct, rename="camel"):
    """An alert as version 2 of Alertmanager's API takes it."""

    labels: dict[str, str]
    annotations: dict[str, str]
    starts_at: str
    ends_at: str


def _labels(notice: Notice) -> dict[str, str]:
    """Return the labels, by which Alertmanager tells alerts apart."""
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


def _postable(notice: Notice, now: float) -> _PostableAlert:
    event = notice.event
    end = now + _ENDS_IN_S.get(event.state, -_SKEW_S)
    return _PostableAlert(
        labels=_labels(notice),
        annotations={"summary": event.message, "id": event.id, "time": event.time},
        starts_at=format_time(min(notice.since, now, end)),
        ends_at=format_time(end),
    )
