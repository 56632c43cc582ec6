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
from headrace_services.alerting.channels import Channel
from headrace_services.alerting.config import ChannelConfig
from headrace_services.alerting.records import Notice

_LIVE = re.compile(r"(?<!\w)@|@(?=everyone|here)|<(?=[@#!])|\](?=\()|=(?=\?)")
"""Apprise escapes text for HTML and Markdown. It leaves mentions, the links of services that take
text for Markdown all the same, and the encoded words of mail headers."""
_BREAK = "\u200b"
_MARGIN = 0.7
"""The share of a service's limit that is used. Escapes need the rest."""

# Its log quotes URLs and replies.
logging.getLogger("apprise").propagate = False


ASSET = apprise.AppriseAsset(
    app_id="Headrace", app_desc="Headrace", app_url="", image_url_mask="", image_url_logo=""
)
_TYPES = {"info": apprise.NotifyType.INFO, "warning": apprise.NotifyType.WARNING}
"""By severity. Any other is a failure."""


def recognise(url: str) -> apprise.NotifyBase | None:
    return apprise.Apprise.instantiate(url, asset=ASSET)


def notify_type(notices: Sequence[Notice]) -> apprise.NotifyType:
    """The type of a message about these: that of the most severe one that has not resolved."""
    types = {
        _TYPES.get(notice.event.severity.lower(), apprise.NotifyType.FAILURE)
        for notice in notices
        if notice.event.state != "resolved"
    }
    ranked = apprise.NotifyType.FAILURE, apprise.NotifyType.WARNING, apprise.NotifyType.INFO
    return next((found for found in ranked if found in types), apprise.NotifyType.SUCCESS)


def _inert(text: str) -> str:
    """One line that no service takes for more than text."""
    return _LIVE.sub(rf"\g<0>{_BREAK}", "".join(c if c.isprintable() else " " for c in text))


def _state(notice: Notice) -> str:
    return "still firing" if notice.is_reminder else notice.event.state


def _about(notice: Notice) -> str:
    event = notice.event
    values = {name: event.column(name) for name in event.key}
    pairs = (f"{name}={'null' if value is None else value}" for name, value in values.items())
    return " ".join([event.name, *pairs])


def _line(notices: Sequence[Notice]) -> str:
    """How a subject stands now, and what it has been through since it was last told."""
    event, firings = notices[-1].event, [n.event for n in notices if n.event.state == "firing"]
    past = ""
    if len(firings) > 1:
        past = f"; it fired {len(firings)} times, first at {firings[0].time}"
    elif firings and firings[0] is not event:
        past = f"; it fired at {firings[0].time}: {firings[0].message}"
    return _inert(
        f"{_state(notices[-1]).upper()} {_about(notices[-1])}: {event.message} ({event.severity}, {event.time}{past})"
    )


class Chat(Channel):
    """Sends what waits as one message, with a line for each subject."""

    kind, merges = "apprise", True
    wait_s, every_s, remind_s, backoff_s = 1.0, 3.0, 4 * 3600.0, 5.0

    def __init__(self, config: ChannelConfig, url: str, service: apprise.NotifyBase) -> None:
        super().__init__(config)
        self.room = int(service.body_maxlen * _MARGIN)
        self._service = service
        self._secrets = Secrets(map(unquote, re.split(r"[/:@?&=,]", url.partition("://")[2])))

    def weight(self, notices: Sequence[Notice]) -> int:
        return min(len(_line(notices).encode()) + 1, self.room)

    async def send(self, subjects: Sequence[Sequence[Notice]]) -> None:
        await self._notify(self._service, subjects)

    async def _notify(
        self, service: apprise.NotifyBase, subjects: Sequence[Sequence[Notice]]
    ) -> None:
        last = [notices[-1] for notices in subjects]
        states = Counter(map(_state, last))
        if len(last) == 1:
            title = f"[{_state(last[0])}] {_about(last[0])}"
        else:
            counts = ", ".join(f"{count} {state}" for state, count in states.items())
            title = f"[{counts}] {', '.join(dict.fromkeys(n.event.name for n in last))}"
        body = "\n".join(_line(s).encode()[: self.room].decode(errors="ignore") for s in subjects)

        def post() -> str | None:
            with apprise.Apprise(service).notify(
                body, _inert(title[:150]), notify_type(last), apprise.NotifyFormat.TEXT
            ) as result:
                return None if result else next((entry.message for entry in result.logs()), "")

        if (why := await to_thread.run_sync(post, abandon_on_cancel=True)) is not None:
            raise failed("unavailable", self._secrets.hide_text(why) or "Apprise could not send it")
