"""The reader of Parquet. It cuts a file into Arrow tables, which `arrow.py` decodes."""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet

from headrace_engine.log.streams import BATCH_BYTES_MAX, BATCH_ROWS_MAX
from headrace_services.formats.arrow import Arrow
from headrace_services.formats.byte_source import ByteSource
from headrace_services.formats.declared import Declared
from headrace_services.formats.records import Chunk, InputError


class Parquet(Arrow):
    """The `Reader` of one Parquet file."""

    def __init__(self, source: ByteSource, declared: Declared) -> None:
        super().__init__(declared)
        self._source = source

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
                        yield Chunk(pa.table(batch).slice(already_read), reached)
        except (pa.ArrowException, OSError, ValueError) as error:
            raise InputError(f"it is not sound Parquet: {error}") from None

    def _open(self) -> Any:
        """Open the file. Parquet needs random access, so all but a plain file is read into memory."""
        source = self._source
        is_plain_file = not source.gzipped and source.size is not None and source.path != "-"
        file = source.path if is_plain_file else pa.BufferReader(source.whole())
        return pa.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
