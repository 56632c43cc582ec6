"""The reader of Parquet. A file brings its own types, so the stream learns no fields from it."""

from collections.abc import Iterator
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.parquet

from headrace_dscl.values import TYPES
from headrace_engine.log.streams import BATCH_BYTES_MAX, BATCH_ROWS_MAX
from headrace_engine.rows import jsonrows, tables
from headrace_engine.rows.tables import Table
from headrace_services.formats.byte_source import ByteSource
from headrace_services.formats.declared import Declared
from headrace_services.formats.jsonlines import JsonLines
from headrace_services.formats.records import Chunk, Decoded, Fields, InputError, Unit, stamped


class Parquet:
    """The `Reader` of one Parquet file. Its chunks are Arrow tables, and its offsets count rows."""

    unit: Unit = "record"
    lines_before = 0
    title = ""
    header = ""
    dialect = None

    def __init__(self, source: ByteSource, declared: Declared) -> None:
        self._source = source
        self._declared = declared

    def chunks(self, offset: int) -> Iterator[Chunk]:
        try:
            file = self._open()
            reached = 0
            for index in range(file.num_row_groups):
                group = file.metadata.row_group(index)
                if reached + group.num_rows <= offset:
                    reached += group.num_rows
                    continue
                rows_that_fit = group.num_rows * BATCH_BYTES_MAX // max(group.total_byte_size, 1)
                batch_rows = min(BATCH_ROWS_MAX // 2, max(1, rows_that_fit))
                for batch in file.iter_batches(batch_rows, [index], use_threads=False):
                    already_read = max(offset - reached, 0)
                    reached += batch.num_rows
                    if reached > offset:
                        yield Chunk(tables.normalise(pa.table(batch).slice(already_read)), reached)
        except (pa.ArrowException, OSError, ValueError) as error:
            raise InputError(f"it is not sound Parquet: {error}") from None

    def _open(self) -> Any:
        """Open the file. Parquet needs random access, so all but a plain file is read into memory."""
        source = self._source
        is_plain_file = not source.gzipped and source.size is not None and source.path != "-"
        file = source.path if is_plain_file else pa.BufferReader(source.whole())
        return pa.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)

    def decode(self, content: Table, fields: Fields, arrived: int) -> Decoded:
        columns = {name: content[name] for name in tables.visible(content)}
        table = stamped(columns, content.num_rows, arrived)
        to_convert = [
            name
            for name, kind in self._declared.types.items()
            if name in columns and columns[name].type != tables.arrow_type(TYPES[kind])
        ]
        if not to_convert:
            return Decoded(fields, table.num_rows, [table])

        # A column that is declared with another type than it has is converted by the rules for JSON.
        lines = jsonrows.json_lines(table.select(to_convert))
        converted = JsonLines(self._source, self._declared).decode(lines, fields, arrived)

        # A dead letter holds the whole row, and not only the converted columns.
        rejected_rows = {reject.line for reject in converted.rejects}
        originals = jsonrows.records(table.take(pa.array(sorted(rejected_rows), pa.int64())))
        rejects = [
            reject._replace(original=msgspec.json.encode(original))
            for reject, original in zip(converted.rejects, originals, strict=True)
        ]

        accepted_rows = [row for row in range(table.num_rows) if row not in rejected_rows]
        table = table.take(pa.array(accepted_rows, pa.int64()))
        if converted.tables:
            converted_columns = tables.concat(converted.tables)
            for name in to_convert:
                table = tables.with_column(table, name, converted_columns[name])
        return Decoded(fields, content.num_rows, [table], rejects)
