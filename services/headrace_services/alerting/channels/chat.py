"""Chat and mail, through Apprise."""

import logging
import re
from collections import Counter
from collections.abc import Sequence
from urllib.parse import unquote

import apprise
from anyio import to_thread

from headrace_broker.faults import failed
from headrace_broker.secrets import Secrets
from headrace_services.alerting.channels.base import Channel, Message
from headrace_services.alerting.config import ChannelConfig
from headrace_services.alerting.records import Notice

_ACTIVE_MARKUP = re.compile(r"(?<!\w)@|@(?=everyone|here)|<(?=[@#!])|\](?=\()|=(?=\?)")
"""Apprise escapes text for HTML and Markdown. It leaves mentions, the links of services that take
text for Markdown all the same, and the encoded words of mail headers."""
_ZERO_WIDTH_SPACE = "\u200b"
_TITLE_CHARS_MAX = 150
_MARGIN = 0.7
"""The share of a service's limit that is used. Escapes need the rest."""

# Apprise's log quotes URLs and replies.
logging.getLogger("apprise").propagate = False


ASSET = apprise.AppriseAsset(
    app_id="Headrace", app_desc="Headrace", app_url="", image_url_mask="", image_url_logo=""
)
_TYPES = {"info": apprise.NotifyType.INFO, "warning": apprise.NotifyType.WARNING}
"""Apprise's type of message for a severity. Any other severity is sent as a failure."""


def recognise(url: str) -> apprise.NotifyBase | None:
    """Return Apprise's plugin for a URL, or None if Apprise has none."""
    return apprise.Apprise.instantiate(url, asset=ASSET)


def _notify_type(notices: Sequence[Notice]) -> apprise.NotifyType:
    """Return the type of the most severe notice that is not a resolve, or else success."""
    types = {
        _TYPES.get(notice.event.severity.lower(), apprise.NotifyType.FAILURE)
        for notice in notices
        if notice.event.state != "resolved"
    }
    ranked = apprise.NotifyType.FAILURE, apprise.NotifyType.WARNING, apprise.NotifyType.INFO
    return next((found for found in ranked if found in types), apprise.NotifyType.SUCCESS)


def _inert(text: str) -> str:
    """Return the text as one line in which no service finds a mention, a link or an encoded word."""
    line = "".join(char if char.isprintable() else " " for char in text)
    return _ACTIVE_MARKUP.sub(rf"\g<0>{_ZERO_WIDTH_SPACE}", line)


def _state(notice: Notice) -> str:
    return "still firing" if notice.is_reminder else notice.event.state


def _name_and_key(notice: Notice) -> str:
    event = notice.event
    values = {name: event.column(name) for name in event.key}
    pairs = (f"{name}={'null' if value is None else value}" for name, value in values.items())
    return " ".join([event.name, *pairs])


def _line(notices: Sequence[Notice]) -> str:
    """Describe a subject's present state, and how it has fired since the last message about it."""
    latest = notices[-1]
    event = latest.event
    firings = [notice.event for notice in notices if notice.event.state == "firing"]
    details = f"{event.severity}, {event.time}"
    if len(firings) > 1:
        details += f"; it fired {len(firings)} times, first at {firings[0].time}"
    elif firings and firings[0] is not event:
        details += f"; it fired at {firings[0].time}: {firings[0].message}"
    return _inert(f"{_state(latest).upper()} {_name_and_key(latest)}: {event.message} ({details})")


def _title(latest: Sequence[Notice]) -> str:
    """Return a message's title, given the latest notice of each of its subjects."""
    if len(latest) == 1:
        return f"[{_state(latest[0])}] {_name_and_key(latest[0])}"
    states = Counter(map(_state, latest))
    counts = ", ".join(f"{count} {state}" for state, count in states.items())
    names = dict.fromkeys(notice.event.name for notice in latest)
    return f"[{counts}] {', '.join(names)}"


class Chat(Channel):
    """Sends the queued notices as one message, with a line for each subject."""

    kind = "apprise"
    merges = True
    wait_s = 1.0
    every_s = 3.0
    remind_s = 4 * 3600.0
    backoff_s = 5.0

    def __init__(self, config: ChannelConfig, url: str, service: apprise.NotifyBase) -> None:
        super().__init__(config)
        self.capacity = int(service.body_maxlen * _MARGIN)
        self._service = service
        url_parts = re.split(r"[/:@?&=,]", url.partition("://")[2])
        self._secrets = Secrets(map(unquote, url_parts))

    def size_of(self, notices: Sequence[Notice]) -> int:
        return min(len(_line(notices).encode()) + 1, self.capacity)

    async def send(self, message: Message) -> None:
        await self._notify(self._service, message)

    async def _notify(self, service: apprise.NotifyBase, message: Message) -> None:
        latest = [notices[-1] for notices in message]
        title = _inert(_title(latest)[:_TITLE_CHARS_MAX])
        lines = (_line(notices).encode()[: self.capacity] for notices in message)
        body = "\n".join(line.decode(errors="ignore") for line in lines)

        def post() -> str | None:
            """Return None on success, or else the first message that Apprise has logged."""
            with apprise.Apprise(service).notify(
                body, title, _notify_type(latest), apprise.NotifyFormat.TEXT
            ) as result:
                if result:
                    return None
                return next((entry.message for entry in result.logs()), "")

        error = await to_thread.run_sync(post, abandon_on_cancel=True)
        if error is not None:
            problem = self._secrets.hide_text(error) or "Apprise could not send it"
            raise failed("unavailable", problem)
