"""Chooses the reader for an input, and turns what a reader decodes into batches for the log."""

from headrace_engine.log.streams import EncodedBatch
from headrace_engine.rows import tables
from headrace_engine.rows.tables import Table
from headrace_services.formats.byte_source import ByteSource
from headrace_services.formats.declared import Declared
from headrace_services.formats.dialect import CsvDialect
from headrace_services.formats.jsonlines import BOM, Json, JsonLines
from headrace_services.formats.records import Content, Decoded, Fields, InputError, Reader

_UNKNOWN_DIALECT = CsvDialect()


def reader_for(
    source: ByteSource, declared: Declared, earlier: CsvDialect = _UNKNOWN_DIALECT
) -> Reader:
    """Open a byte source, and choose its reader by its suffix and its first bytes.

    `earlier` is the dialect of the stream's earlier CSV. This blocks on a pipe.
    """
    source.open()
    if source.head.startswith(b"PAR1") or source.suffix == ".parquet":
        from headrace_services.formats.parquet import Parquet

        return Parquet(source, declared)

    start = source.head.removeprefix(BOM).lstrip()
    is_zip = start.startswith(b"PK\x03\x04")
    if is_zip or b"\0" in start[:64]:
        raise InputError(
            "it is not UTF-8 text; save it as JSON Lines, JSON or CSV in UTF-8, or as Parquet"
        )

    first_line, _, rest = start.partition(b"\n")
    first_line = first_line.rstrip()
    # One torn line at the top must not make CSV of JSON Lines.
    looks_like_json = start[:1] in b"[{" or rest.startswith(b'{"')
    is_json = looks_like_json or source.suffix in (".jsonl", ".ndjson", ".json")
    if source.suffix in (".csv", ".tsv") or not is_json:
        from headrace_services.formats.delimited import Csv

        return Csv(source, declared, earlier)

    if source.suffix in (".jsonl", ".ndjson"):
        is_one_value = first_line == b"["
    else:
        is_one_value = first_line.startswith(b"[") or first_line.endswith((b"{", b"[", b","))
    return Json(source, declared) if is_one_value else JsonLines(source, declared)


def decode(
    reader: Reader, content: Content, fields: Fields, arrived: int
) -> tuple[Decoded, list[EncodedBatch]]:
    """Decode a chunk, and encode its events as batches that are ready to append."""
    decoded = reader.decode(content, fields, arrived)
    return decoded, [EncodedBatch.of(table) for table in _joined(decoded.tables)]


def _joined(parts: list[Table]) -> list[Table]:
    """Join neighbouring tables wherever one schema holds all their values exactly."""
    if len(parts) < 2:
        return parts
    whole = tables.widened(parts)
    if whole is not None:
        return [whole.combine_chunks()]
    half = len(parts) // 2
    return _joined(parts[:half]) + _joined(parts[half:])
