"""Chooses the reader for an input."""

from headrace_services.formats.byte_source import ByteSource, MemorySource
from headrace_services.formats.declared import Declared
from headrace_services.formats.dialect import CsvDialect
from headrace_services.formats.jsonlines import BOM, Json, JsonLines
from headrace_services.formats.records import Content, InputError, Reader

_UNKNOWN_DIALECT = CsvDialect()


def reader_for(
    source: ByteSource,
    declared: Declared,
    earlier: CsvDialect = _UNKNOWN_DIALECT,
    state: bytes = b"",
) -> Reader:
    """Open a byte source, and choose its reader by its suffix and its first bytes.

    `earlier` is the dialect of the stream's earlier CSV. To resume, give the `state` of the last
    chunk that was read. This blocks on a pipe.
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


def read_csv_body(body: bytes, declared: Declared, earlier: CsvDialect) -> tuple[Reader, Content]:
    """Return the reader of a whole body of CSV in UTF-8, and all its records as one chunk."""
    reader = reader_for(MemorySource(body, ".csv"), declared, earlier)
    return reader, b"".join(chunk.content for chunk in reader.chunks(0))
