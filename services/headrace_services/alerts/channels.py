"""The ways out: what a kind of channel sends, and its usual pace. No message of theirs holds a URL."""

import asyncio
import base64
import hmac
import re
import time
from collections.abc import Sequence
from http.client import responses
from pathlib import Path
from typing import ClassVar

import msgspec
from yarl import URL

from headrace_broker.config import Secret
from headrace_broker.faults import NeverSentError, failed
from headrace_broker.transports.http import JSON, KINDS, HttpClient, Site
from headrace_dscl.durations import format_duration, parse_duration
from headrace_dscl.errors import InvalidError
from headrace_dscl.values import format_time
from headrace_services.alerts.config import ChannelConfig, Kind
from headrace_services.alerts.records import Notice

TIMEOUT_S = 15.0
"""The least that Standard Webhooks recommends."""
_ALERTS_PATH = "/api/v2/alerts"
_LASTS_S, _NOTICE_LASTS_S = 86_400, 300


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


class _Posting(Channel):
    def __init__(self, config: ChannelConfig, site: Site) -> None:
        super().__init__(config)
        self._site = site

    async def _post(self, url: URL, headers: dict[str, str], body: bytes) -> None:
        try:
            async with asyncio.timeout(TIMEOUT_S):
                answer = await self._site.fetch("POST", url, headers | JSON, body)
        except TimeoutError:
            raise failed("timeout", f"no answer within {format_duration(TIMEOUT_S)}") from None
        except NeverSentError as error:
            why = str(error).replace(self._site.url.raw_host or "", "its host")
            raise failed("unavailable", why) from None
        if not 200 <= answer.status < 300:
            said = f"it answered {answer.status} {responses.get(answer.status, '')}".strip()
            raise failed(
                KINDS.get(answer.status, "error"), said, "", answer.status, answer.retry_after_s
            )


class Webhook(_Posting):
    """As in Standard Webhooks."""

    kind, concurrency = "webhook", 32

    def __init__(self, config: ChannelConfig, site: Site, keys: Sequence[bytes] = ()) -> None:
        super().__init__(config, site)
        self._keys = keys

    async def send(self, subjects: Sequence[Sequence[Notice]]) -> None:
        ((notice,),) = subjects
        body, now = msgspec.json.encode(notice.event), str(int(time.time()))
        if notice.is_reminder:
            body = body[:-1] + b',"reminder":true}'
        headers = {"webhook-id": notice.id, "webhook-timestamp": now}
        if self._keys:
            signed = f"{notice.id}.{now}.".encode() + body
            digests = (base64.b64encode(hmac.digest(key, signed, "sha256")) for key in self._keys)
            headers["webhook-signature"] = " ".join(f"v1,{digest.decode()}" for digest in digests)
        await self._post(self._site.url, headers, body)


class Alertmanager(_Posting):
    """It keeps alerts in memory alone, and takes one whose end has come for resolved."""

    kind, room, remind_s, must_remind = "alertmanager", 500, 60.0, True

    async def send(self, subjects: Sequence[Sequence[Notice]]) -> None:
        url = self._site.url
        url = url if url.path.endswith(_ALERTS_PATH) else self._site.under(_ALERTS_PATH)
        await self._post(url, {}, msgspec.json.encode([_posted(one) for (one,) in subjects]))


def _posted(notice: Notice) -> dict[str, object]:
    event, now = notice.event, time.time()
    labels = {"alertname": event.name, "severity": event.severity, "document": notice.document}
    for name in event.key:
        label = re.sub("[^A-Za-z0-9_]", "_", name)
        while label in labels or not label[0].isalpha():
            label = f"key_{label}"
        labels[label] = event.column(name) or ""
    lasts_s = {"firing": _LASTS_S, "notice": _NOTICE_LASTS_S}.get(event.state, 0)
    return {
        "labels": labels,
        "annotations": {"summary": event.message, "id": event.id, "time": event.time},
        "startsAt": format_time(min(notice.since, now)),
        "endsAt": format_time(now + lasts_s),
    }


def open_channel(config: ChannelConfig, folder: Path, client: HttpClient) -> Channel:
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
    site = Site(client, url, headers)
    if kind == "alertmanager":
        return Alertmanager(config, site)
    return Webhook(config, site, [_signing_key(value(given)) for given in config.keys])


def _signing_key(secret: str) -> bytes:
    text = secret.removeprefix("whsec_").rstrip("=")
    try:
        return base64.b64decode(text + "=" * (-len(text) % 4), validate=True)
    except ValueError:
        hint = "make one with: echo whsec_$(openssl rand -base64 32)"
        raise InvalidError("its secret is not whsec_ and base64", hint) from None
