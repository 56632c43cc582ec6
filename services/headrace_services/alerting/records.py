"""An alert as the desk keeps it, and a notice on its way to a channel."""

from typing import Any

import msgspec
from msgspec import Raw, Struct

from headrace_dscl.expressions.evaluate import field_of
from headrace_dscl.messages import as_text
from headrace_services.alerting.element import Source


class Event(Struct, gc=False):
    id: str
    name: str
    state: str
    key: dict[str, Any]
    severity: str
    message: str
    time: str
    run: str | None
    row: Raw

    def label(self, name: str, document: str) -> str | None:
        """What silences, inhibitions and groups go by: one of its own fields, its key's, or its row's."""
        own = {"name": self.name, "severity": self.severity, "document": document, "run": self.run}
        value = own.get(name)
        return self.column(name.removeprefix("key.")) if value is None else value

    def column(self, name: str) -> str | None:
        if (value := field_of(self.key, name)) is None:
            value = field_of(msgspec.json.decode(self.row), name)
        if type(value) is float and value.is_integer():
            value = int(value)
        return None if value is None else as_text(value)


class Acknowledgement(Struct, forbid_unknown_fields=True):
    by: str = ""
    note: str = ""


class Firing(Struct, gc=False, omit_defaults=True):
    event: Event
    source: Source
    since: float
    told: dict[str, float] = {}
    """The destinations that it has gone to, and when it last did."""
    acknowledged: Acknowledgement | None = None
    is_ending: bool = False
    """Its resolve is in the stream."""

    @property
    def run(self) -> str:
        """The one whose alert it is, unless runs hand it on."""
        return "" if self.source.heritable else self.event.run or ""


class Notice(Struct, gc=False):
    id: str
    event: Event
    document: str
    made: float
    since: float
    """When its alert fired."""
    run: str = ""
    is_reminder: bool = False

    @property
    def subject(self) -> tuple[str, str, str, bytes]:
        """Notices of one subject go in order. A key's next alert has the subject of its last."""
        event = self.event
        key = event.id.encode() if event.state == "notice" else msgspec.json.encode(event.key)
        return self.document, self.run, event.name, key
