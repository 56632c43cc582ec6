"""The records of the alert manager: an event, a firing alert, and a notice for a channel."""

from typing import Any

import msgspec
from msgspec import Raw, Struct, field

from headrace_dscl import decimals
from headrace_dscl.expressions import paths
from headrace_dscl.messages import as_text
from headrace_services.alerting.rule import Source


class Event(Struct, gc=False):
    """An event of the stream `alerts`, or of a `<notify>`. This is also a webhook's body."""

    id: str
    """The alert's id, which its firing and its resolve share."""
    name: str
    state: str
    """Either "firing", "resolved", or "notice" for a one-off message that never resolves."""
    key: dict[str, Any]
    severity: str
    message: str
    time: str
    run: str | None
    row: Raw

    def label(self, name: str, document: str) -> str | None:
        """Return the value that silences and groups match on: a field of the event, or a column."""
        own = {"name": self.name, "severity": self.severity, "document": document, "run": self.run}
        value = own.get(name)
        return self.column(name.removeprefix("key.")) if value is None else value

    def column(self, name: str) -> str | None:
        """Return a column of the key, or else of the row, as text. 7.0 gives the same as 7."""
        value = paths.value_at(self.key, name)
        if value is None:
            value = paths.value_at(msgspec.json.decode(self.row), name)
        if type(value) is float and value.is_integer():
            value = int(value)
        return None if value is None else as_text(value)


class Acknowledgement(Struct, forbid_unknown_fields=True):
    """Says that somebody is seeing to an alert, which stops its reminders."""

    by: str = ""
    note: str = ""


class Firing(Struct, gc=False, omit_defaults=True):
    """An alert that has fired and not yet resolved, as the alert manager stores it."""

    event: Event
    source: Source
    since: float
    """When the alert manager read its event."""
    sent_to: dict[str, float] = field(default_factory=dict, name="told")
    """For each destination that the alert has been queued for: when it last was."""
    acknowledged: Acknowledgement | None = None
    is_ending: bool = False
    """Whether the alert manager has written its resolve to the stream, and has yet to read it."""

    @property
    def run(self) -> str:
        """The id of the run that owns the alert, or empty if each run hands it on to the next."""
        return "" if self.source.heritable else self.event.run or ""


class Notice(Struct, gc=False):
    """One event on its way to one destination."""

    id: str
    """The same at every attempt, so that a receiver can drop repeats."""
    event: Event
    document: str
    made: float
    """When it was queued."""
    since: float
    """When its alert fired."""
    run: str = ""
    is_reminder: bool = False

    @property
    def subject(self) -> tuple[str, str, str, bytes]:
        """What the notice is about: one key of one rule. A subject's notices are sent in order.

        Successive alerts of a key have the same subject, and each one-off message has its own.
        """
        event = self.event
        key = event.id.encode() if event.state == "notice" else decimals.encode(event.key)
        return self.document, self.run, event.name, key
