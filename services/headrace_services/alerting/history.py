"""The stream `alert_history`: all that has happened to alerts. A line commits with what it tells of."""

import msgspec
import pyarrow as pa

from headrace_engine.engine import Engine
from headrace_engine.log.streams import EncodedBatch
from headrace_engine.rows import tables
from headrace_engine.stages import ALERT_HISTORY
from headrace_services.alerting.records import Event

_TEXTS = "what", "alert", "name", "document", "key", "severity", "message", "channel", "by", "note"


class History:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._lines: list[tuple[object, ...]] = []
        engine.journal.before_commit.append(self._append)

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
        about: tuple[object, ...] = (None,) * 6
        if event:
            key = msgspec.json.encode(event.key)
            about = event.id, event.name, document or None, key, event.severity, event.message
        now_us = round(self._engine.now() * 1e6)
        self._lines.append((now_us, what, *about, channel, by or None, note or None))

    def _append(self) -> None:
        if self._lines:
            times, *texts = zip(*self._lines, strict=True)
            self._lines.clear()
            columns = {
                name: pa.array(part, pa.string()) for name, part in zip(_TEXTS, texts, strict=True)
            }
            columns |= {
                "key": tables.as_json(columns["key"]),
                tables.ARRIVED: pa.array(times, pa.int64()),
            }
            table = pa.table({"time": pa.array(times, tables.TIME)} | columns)
            self._engine.log[ALERT_HISTORY].append(EncodedBatch.of(table))
