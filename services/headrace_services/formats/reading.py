"""Chooses the reader for an input."""

import re

from headrace_services.formats.byte_source import ByteSource, MemorySource
from headrace_services.formats.declared import Declared
from headrace_services.formats.dialect import CsvDialect
from headrace_services.formats.foreign import refuse_foreign_bytes, refuse_foreign_text
from headrace_services.formats.jsonlines import BOM, Json, JsonLines
from headrace_services.formats.records import Content, InputError, Reader
from headrace_services.formats.text_encoding import NOT_UTF_8, is_utf_8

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
    if is_parquet(source.head) or source.suffix == ".parquet":
        from headrace_services.formats.parquet import Parquet

        return Parquet(source, declared)

    refuse_foreign_bytes(source.head)
    source.decode_as(declared.encoding)
    start = source.head.removeprefix(BOM).lstrip()
    if b"\0" in start[:64]:
        raise InputError(
            f"it is {NOT_UTF_8}"
            if is_utf_8(declared.encoding)
            else f"it is not {declared.encoding} text"
        )
    # A document that gives a layout has said that this is CSV.
    if start[:1] not in b"[{" and not declared.separator and declared.skip is None:
        refuse_foreign_text(source.head)

    first_line, _, rest = start.partition(b"\n")
    first_line = first_line.rstrip()
    # One torn line at the top must not make CSV of JSON Lines.
    looks_like_json = start[:1] in b"[{" or rest.startswith(b'{"')
    is_json = looks_like_json or source.suffix in (".jsonl", ".ndjson", ".json")
    if source.suffix in (".csv", ".tsv") or not is_json:
        from headrace_services.formats.delimited import Csv

        return Csv(source, declared, earlier, state)

    if source.suffix in (".jsonl", ".ndjson"):
        is_one_value = first_line == b"["
    else:
        is_one_value = first_line.startswith(b"[") or first_line.endswith((b"{", b"[", b","))
    return Json(source, declared) if is_one_value else JsonLines(source, declared)


def read_csv_body(body: bytes, declared: Declared, earlier: CsvDialect) -> tuple[Reader, Content]:
    """Return the reader of a whole body of CSV in UTF-8, and all its records as one chunk."""
    from headrace_services.formats.delimited import Csv

    reader = reader_for(MemorySource(body, ".csv"), declared, earlier)
    if not isinstance(reader, Csv):
        raise InputError("it is Parquet, and not CSV")
    return reader, reader.whole()


def is_parquet(head: bytes) -> bool:
    """Return whether an input begins as Parquet does. A CSV column may be named PAR1 too."""
    return bool(re.match(rb"PAR1[^\s -~]", head))
