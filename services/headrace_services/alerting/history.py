"""The stream `alert_history`: an audit log of all that has happened to alerts."""

import msgspec
import pyarrow as pa

from headrace_dscl import decimals
from headrace_engine.engine import Engine
from headrace_engine.log.batches import EncodedBatch
from headrace_engine.rows import tables
from headrace_engine.stages import ALERT_HISTORY
from headrace_services.alerting.records import Event


class _Entry(msgspec.Struct, gc=False):
    """One event of the stream. The fields after the time are its text columns."""

    time_us: int
    what: str
    alert: str | None
    name: str | None
    document: str | None
    key: bytes | None
    severity: str | None
    message: str | None
    channel: str | None
    by: str | None
    note: str | None


_ENTRY_TYPE = pa.struct(
    [("time", tables.TIME), *((name, pa.string()) for name in _Entry.__struct_fields__[1:])]
)


class History:
    """Buffers entries, and appends them just before the journal's next commit.

    An entry is thus committed together with the change that it describes.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._entries: list[_Entry] = []
        engine.journal.before_commit.append(self._flush)

    def note(
        self,
        what: str,
        event: Event | None = None,
        document: str | None = None,
        *,
        channel: str | None = None,
        by: str | None = None,
        note: str | None = None,
    ) -> None:
        """Record that something, such as "fired" or "sent", has happened to an alert or a silence."""
        entry = _Entry(
            time_us=round(self._engine.now() * 1e6),
            what=what,
            alert=event.id if event else None,
            name=event.name if event else None,
            document=document or None,
            key=decimals.encode(event.key) if event else None,
            severity=event.severity if event else None,
            message=event.message if event else None,
            channel=channel,
            by=by or None,
            note=note or None,
        )
        self._entries.append(entry)

    def _flush(self) -> None:
        if not self._entries:
            return
        entries = pa.array(list(map(msgspec.structs.astuple, self._entries)), _ENTRY_TYPE)
        self._entries.clear()
        columns = dict(zip(_ENTRY_TYPE.names, entries.flatten(), strict=True))
        columns["key"] = tables.as_json(columns["key"])
        columns[tables.ARRIVED] = columns["time"].view(pa.int64())
        self._engine.log[ALERT_HISTORY].append(EncodedBatch.of(pa.table(columns)))
