"""Channels: the kinds of receiver that alerts can be sent to.

`open_channel` chooses the kind for a configuration. aiohttp and Apprise are slow to import, so each
kind's module is imported only when a channel needs it.
"""

import base64
from pathlib import Path

from headrace_broker.config import Secret
from headrace_dscl.errors import InvalidError
from headrace_services.alerting.channels.base import Channel
from headrace_services.alerting.config import ChannelConfig, Kind

__all__ = ["Channel", "open_channel"]

_ALERTMANAGER_PATH = "/api/v2/alerts"


def open_channel(config: ChannelConfig, folder: Path) -> Channel:
    """Return the channel for a configuration, whose files of secrets are relative to `folder`.

    Raises `InvalidError`.
    """
    url = _reveal(config.url, folder)
    kind = config.kind
    if not kind and url.partition("?")[0].endswith(_ALERTMANAGER_PATH):
        kind = "alertmanager"
    # Apprise knows the https:// URLs that Slack, Discord and their like give out.
    may_be_apprise = not (kind or url.startswith("http://") or config.secret)
    if kind == "apprise" or may_be_apprise:
        if channel := _open_apprise(config, url):
            return channel
        if kind or not url.startswith("https://"):
            raise InvalidError(
                "Apprise cannot use its url", "compare it with Apprise's list of services"
            )
    return _open_http(config, url, kind, folder)


def _open_apprise(config: ChannelConfig, url: str) -> Channel | None:
    """Return a channel for the URL, or None if Apprise does not know its service."""
    from headrace_services.alerting.channels.chat import Chat, recognise
    from headrace_services.alerting.channels.paging import Pager, keeps_incidents

    service = recognise(url)
    if not service:
        return None
    if config.secret or config.headers:
        raise InvalidError("only a webhook has a secret or headers", "remove them")
    if keeps_incidents(service):
        return Pager(config, url, service)
    return Chat(config, url, service)


def _open_http(config: ChannelConfig, url: str, kind: Kind | None, folder: Path) -> Channel:
    from headrace_broker.transports.http import parse
    from headrace_services.alerting.channels.http import Alertmanager, Webhook

    if config.group_by:
        raise InvalidError("only chat and mail are grouped", "remove group_by")
    headers = {name: _reveal(value, folder) for name, value in config.headers.items()}
    if not all(text.isascii() and text.isprintable() for pair in headers.items() for text in pair):
        raise InvalidError("a header cannot be sent", "keep it to one line of ASCII")
    parsed = parse(url)
    if parsed.user is not None:
        credentials = f"{parsed.user}:{parsed.password or ''}"
        headers["Authorization"] = f"Basic {base64.b64encode(credentials.encode()).decode()}"
    if kind == "alertmanager":
        path = parsed.raw_path.rstrip("/").removesuffix(_ALERTMANAGER_PATH) + _ALERTMANAGER_PATH
        return Alertmanager(config, parsed.with_path(path, encoded=True, keep_query=True), headers)
    keys = [_signing_key(_reveal(secret, folder)) for secret in config.keys]
    return Webhook(config, parsed, headers, keys)


def _reveal(value: str | Secret, folder: Path) -> str:
    return value if isinstance(value, str) else value.prefix + value.reveal(folder)


def _signing_key(secret: str) -> bytes:
    text = secret.removeprefix("whsec_").rstrip("=")
    padding = "=" * (-len(text) % 4)
    try:
        return base64.b64decode(text + padding, validate=True)
    except ValueError:
        hint = "make one with: echo whsec_$(openssl rand -base64 32)"
        raise InvalidError("its secret is not whsec_ and base64", hint) from None
