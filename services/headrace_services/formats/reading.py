"""What files and published bodies share: choosing a reader, and what becomes of its output."""

import base64
from typing import Any

from headrace_engine.log.streams import EncodedBatch
from headrace_engine.rows import tables
from headrace_engine.rows.tables import Table
from headrace_services.formats.byte_source import ByteSource
from headrace_services.formats.declared import Declared
from headrace_services.formats.dialect import CsvDialect
from headrace_services.formats.jsonlines import BOM, Json, JsonLines
from headrace_services.formats.records import Decoded, Fields, InputError, Reader, Reject


def reader_for(feed: ByteSource, declared: Declared, earlier: CsvDialect = CsvDialect()) -> Reader:  # noqa: B008  # It is a tuple.
    feed.open()
    start = feed.head.removeprefix(BOM).lstrip()
    first_line = start.partition(b"\n")[0].rstrip()
    # One torn line at the top must not make CSV of JSON Lines.
    looks_like_json = start[:1] in b"[{" or start.partition(b"\n")[2].startswith(b'{"')
    if feed.head.startswith(b"PAR1") or feed.suffix == ".parquet":
        from headrace_services.formats.parquet import Parquet

        return Parquet(feed, declared)
    if b"\0" in start[:64] or start.startswith(b"PK\x03\x04"):
        raise InputError(
            "it is not UTF-8 text; save it as JSON Lines, JSON or CSV in UTF-8, or as Parquet"
        )
    if feed.suffix in (".csv", ".tsv") or not (
        feed.suffix in (".jsonl", ".ndjson", ".json") or looks_like_json
    ):
        from headrace_services.formats.delimited import Csv

        return Csv(feed, declared, earlier)
    whole = first_line.startswith(b"[") or first_line.endswith((b"{", b"[", b","))
    if feed.suffix in (".jsonl", ".ndjson"):
        whole = first_line == b"["
    return (Json if whole else JsonLines)(feed, declared)


def letter(name: str, stream: str, reject: Reject, where: str, header: str) -> dict[str, Any]:
    text = reject.original.decode(errors="replace")
    found = {"id": name, "stream": stream, "reason": f"{where}: {reject.reason}", "record": text}
    found |= {"header": header} if header else {}
    exact = text.encode() == reject.original
    return found if exact else found | {"record_base64": base64.b64encode(reject.original).decode()}


def decode(
    reader: Reader, content: Any, fields: Fields, arrived: int
) -> tuple[Decoded, list[EncodedBatch]]:
    decoded = reader.decode(content, fields, arrived)
    return decoded, [EncodedBatch.of(table) for table in _joined(decoded.tables)]


def _joined(parts: list[Table]) -> list[Table]:
    """As few tables as hold every value exactly."""
    if len(parts) < 2:
        return parts
    if (whole := tables.widened(parts)) is not None:
        return [whole.combine_chunks()]
    return _joined(parts[: len(parts) // 2]) + _joined(parts[len(parts) // 2 :])
