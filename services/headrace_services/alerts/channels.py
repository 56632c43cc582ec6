"""The ways out: what a kind of channel sends, and its usual pace. No message of theirs holds a URL."""

import base64
import hmac
import re
import time
from collections.abc import Mapping, Sequence
from http.client import responses
from pathlib import Path
from typing import ClassVar

import msgspec
from yarl import URL

from headrace_broker.config import Secret
from headrace_broker.faults import failed
from headrace_broker.transports.http import KINDS, parse, retry_after_s
from headrace_dscl.durations import parse_duration
from headrace_dscl.errors import InvalidError
from headrace_dscl.values import format_time
from headrace_services.alerts.config import ChannelConfig, Kind
from headrace_services.alerts.poster import Poster
from headrace_services.alerts.records import Notice

_ALERTS_PATH = "/api/v2/alerts"
_LASTS_S, _NOTICE_LASTS_S = 86_400, 300
_SKEW_S = 10.0
"""Alertmanager ignores a resolve whose end, by its own clock, is yet to come."""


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

    def close(self) -> None:
        """Let go of its connections."""


class _Posting(Channel):
    def __init__(self, config: ChannelConfig, url: URL, headers: Mapping[str, str]) -> None:
        super().__init__(config)
        self._poster = Poster(url, headers)

    async def _post(self, headers: bytes, body: bytes) -> None:
        status, retry_after = await self._poster.post(headers, body)
        if status >= 300:
            said = f"it answered {status} {responses.get(status, '')}".strip()
            raise failed(KINDS.get(status, "error"), said, "", status, retry_after_s(retry_after))

    def close(self) -> None:
        self._poster.close()


class Webhook(_Posting):
    """As in Standard Webhooks."""

    kind, concurrency = "webhook", 32

    def __init__(
        self, config: ChannelConfig, url: URL, headers: Mapping[str, str], keys: Sequence[bytes]
    ) -> None:
        super().__init__(config, url, headers)
        self._signers = [hmac.new(key, digestmod="sha256") for key in keys]

    async def send(self, subjects: Sequence[Sequence[Notice]]) -> None:
        ((notice,),) = subjects
        name, body, now = notice.id.encode(), msgspec.json.encode(notice.event), int(time.time())
        if notice.is_reminder:
            body = body[:-1] + b',"reminder":true}'
        headers, signatures = b"webhook-id: %b\r\nwebhook-timestamp: %d\r\n" % (name, now), b""
        for signer in self._signers:
            (signer := signer.copy()).update(b"%b.%d.%b" % (name, now, body))
            signatures += b" v1," + base64.b64encode(signer.digest())
        await self._post(headers + (signatures and b"webhook-signature:%b\r\n" % signatures), body)


class Alertmanager(_Posting):
    """It keeps alerts in memory alone, and takes one whose end has come for resolved."""

    kind, room, remind_s, must_remind = "alertmanager", 500, 60.0, True

    async def send(self, subjects: Sequence[Sequence[Notice]]) -> None:
        await self._post(b"", msgspec.json.encode([_posted(one) for (one,) in subjects]))


def _posted(notice: Notice) -> dict[str, object]:
    event, now = notice.event, time.time()
    labels = {"alertname": event.name, "severity": event.severity, "document": notice.document}
    labels |= {"run": notice.run} if notice.run else {}
    for name in event.key:
        label = re.sub("[^A-Za-z0-9_]", "_", name)
        while label in labels or not label[0].isalpha():
            label = f"key_{label}"
        labels[label] = event.column(name) or ""
    lasts_s = {"firing": _LASTS_S, "notice": _NOTICE_LASTS_S}.get(event.state, -_SKEW_S)
    labels |= {"notice": event.id} if event.state == "notice" else {}  # Labels tell alerts apart.
    return {
        "labels": labels,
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
        from headrace_services.alerts.chat import Chat, recognise

        if service := recognise(url):
            if config.secret or config.headers:
                raise InvalidError("only a webhook has a secret or headers", "remove them")
            return Chat(config, url, service)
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
