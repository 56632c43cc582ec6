"""The services of Apprise's that keep incidents, such as PagerDuty and Opsgenie.

Each alert is one incident there, whose key is the alert's id. Left to itself, Apprise would take the
key from the message, or use none, and no resolve would find its firing.
"""

from collections.abc import Sequence
from typing import Any

import apprise
import requests
from apprise.plugins import url_to_dict
from apprise.plugins.jira import JIRA_API_LOOKUP, NotifyJira
from apprise.plugins.opsgenie import OPSGENIE_API_LOOKUP, NotifyOpsgenie

from headrace_services.alerting.channels.base import Message
from headrace_services.alerting.channels.chat import ASSET, Chat
from headrace_services.alerting.config import ChannelConfig
from headrace_services.alerting.records import Event, Notice

_KEY_ARGUMENTS = {
    "amonit": "alias",
    "firehydrant": "dedup",
    "goalert": "dedup",
    "ilert": "dedup",
    "incidentio": "dedup",
    "jira": "alias",
    "opsgenie": "alias",
    "opsimate": "dedup",
    "pagerduty": "dedup",
    "pagertree": "thirdparty",
    "signl4": "external_id",
    "splunk": "entity_id",
    "squadcast": "dedup",
    "teampager": "dedup",
}
"""By plugin: the argument that takes an incident's key."""
_PRIORITIES = {"critical": "p1", "error": "p2", "warning": "p3", "info": "p5"}
"""Opsgenie's priority for each severity."""


def _plugin(service: apprise.NotifyBase) -> str:
    return type(service).__module__.removeprefix("apprise.plugins.")


def keeps_incidents(service: apprise.NotifyBase) -> bool:
    return _plugin(service) in _KEY_ARGUMENTS


def _close_by_alias(service: Any, api_urls: dict[str, str], note: str) -> bool:
    """Close an incident by its key, and return whether the service has accepted that.

    Apprise closes only the alerts that the same object has opened, which a restart forgets.
    """
    url = f"{api_urls[service.region_name]}/{service.alias}/close"
    payload = {"source": service.app_desc, "note": note}
    is_accepted, _ = service._fetch(requests.post, url, payload, {"identifierType": "alias"})
    return bool(is_accepted)


class _OpsgenieClose(NotifyOpsgenie):  # type: ignore[no-untyped-call]
    """Apprise's plugin for Opsgenie, changed to close the incident of its `alias`."""

    def send(self, body: str, *args: Any, **kwargs: Any) -> bool:
        return _close_by_alias(self, OPSGENIE_API_LOOKUP, body)


class _JiraClose(NotifyJira):  # type: ignore[no-untyped-call]
    """Apprise's plugin for Jira, changed to close the incident of its `alias`."""

    def send(self, body: str, *args: Any, **kwargs: Any) -> bool:
        return _close_by_alias(self, JIRA_API_LOOKUP, body)


_CLOSERS = {"opsgenie": _OpsgenieClose, "jira": _JiraClose}


class Pager(Chat):
    """Sends each notice by itself, under the key of its alert's incident."""

    merges = False
    wait_s = 0.0
    every_s = 0.5

    def __init__(self, config: ChannelConfig, url: str, service: apprise.NotifyBase) -> None:
        super().__init__(config, url, service)
        self._plugin = _plugin(service)
        self._arguments = url_to_dict(url)  # type: ignore[no-untyped-call]

    def size_of(self, notices: Sequence[Notice]) -> int:
        return self.capacity

    async def send(self, message: Message) -> None:
        ((notice,),) = message
        await self._notify(self._service_for(notice.event), message)

    def _service_for(self, event: Event) -> apprise.NotifyBase:
        """Return an instance of the plugin that sends one event.

        The URL's arguments override the defaults, but not the incident's key or a resolve's action.
        """
        plugin: Any = type(self._service)
        arguments = self._defaults(event.severity.lower()) | self._arguments
        arguments[_KEY_ARGUMENTS[self._plugin]] = event.id
        if event.state == "resolved":
            plugin = _CLOSERS.get(self._plugin, plugin)
            arguments["action"] = "map"
            arguments.pop("status", None)
        service: apprise.NotifyBase = plugin(**arguments | {"asset": ASSET})
        return service

    def _defaults(self, severity: str) -> dict[str, Any]:
        """Return keyword arguments for the plugin."""
        if self._plugin in _CLOSERS:
            # With "map", an alert of severity info would be a note on one that does not exist.
            return {"action": "new", "priority": _PRIORITIES.get(severity)}
        if self._plugin == "pagerduty" and severity == "error":
            return {"action": "map", "severity": severity}  # Apprise has no type for it.
        return {"action": "map"}
