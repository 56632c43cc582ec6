"""Parquet, which brings its own types."""

from collections.abc import Iterator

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
    unit: Unit = "record"
    lines_before = 0
    title = ""
    header = ""
    dialect = None

    def __init__(self, feed: ByteSource, declared: Declared) -> None:
        self._feed, self._declared = feed, declared

    def chunks(self, offset: int) -> Iterator[Chunk]:
        feed = self._feed
        try:
            file = pa.parquet.ParquetFile(
                pa.BufferReader(feed.whole())
                if feed.gzipped or feed.size is None or feed.path == "-"
                else feed.path,
                buffer_size=2**20,
                pre_buffer=False,
            )
            reached = 0
            for group in range(file.num_row_groups):
                about = file.metadata.row_group(group)
                if reached + about.num_rows <= offset:
                    reached += about.num_rows
                    continue
                rows = min(
                    BATCH_ROWS_MAX // 2,
                    max(1, about.num_rows * BATCH_BYTES_MAX // max(about.total_byte_size, 1)),
                )
                for batch in file.iter_batches(rows, [group], use_threads=False):
                    reached += batch.num_rows
                    if reached > offset:
                        table = pa.table(batch).slice(max(offset - reached + batch.num_rows, 0))
                        yield Chunk(tables.normalise(table), reached)
        except (pa.ArrowException, OSError, ValueError) as error:
            raise InputError(f"it is not sound Parquet: {error}") from None

    def decode(self, content: Table, fields: Fields, arrived: int) -> Decoded:
        columns = {name: content[name] for name in tables.visible(content)}
        table = stamped(columns, content.num_rows, arrived)
        others = [
            name
            for name, kind in self._declared.types.items()
            if name in columns and columns[name].type != tables.arrow_type(TYPES[kind])
        ]
        if not others:
            return Decoded(fields, table.num_rows, [table])
        # Columns that are declared otherwise than they are stored follow the rules for JSON.
        read = JsonLines(self._feed, self._declared).decode(
            jsonrows.json_lines(table.select(others)), fields, arrived
        )
        refused = {reject.line for reject in read.rejects}
        originals = jsonrows.records(table.take(pa.array(sorted(refused), pa.int64())))
        rejects = [
            r._replace(original=msgspec.json.encode(row))
            for r, row in zip(read.rejects, originals, strict=True)
        ]
        table = table.take(
            pa.array([place for place in range(table.num_rows) if place not in refused], pa.int64())
        )
        for name in others if read.tables else ():
            table = tables.with_column(table, name, tables.concat(read.tables)[name])
        return Decoded(fields, content.num_rows, [table], rejects)
