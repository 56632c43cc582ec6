"""The reader of Parquet. It cuts a file into Arrow tables, which `arrow.py` decodes."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from headrace_broker.kit.unpacked_size import TooLargeError, measure, row_sizes
from headrace_engine.log.streams import BATCH_BYTES_MAX
from headrace_services.formats import parquet_sizes
from headrace_services.formats.arrow import Arrow
from headrace_services.formats.byte_source import RECORD_BYTES_MAX, WHOLE_BYTES_MAX, ByteSource
from headrace_services.formats.declared import Declared
from headrace_services.formats.records import Chunk, InputError
from headrace_services.formats.spool import spooled

_UNCUT_BYTES_MAX = 4 * BATCH_BYTES_MAX


class Parquet(Arrow):
    """The `Reader` of one Parquet file."""

    def __init__(self, source: ByteSource, declared: Declared) -> None:
        super().__init__(declared)
        self._source = source

    def chunks(self, offset: int) -> Iterator[Chunk]:
        try:
            with self._open() as data:
                yield from _chunks(data, offset)
        except (pa.ArrowException, OSError, ValueError) as error:
            raise InputError(f"it is not sound Parquet: {error}") from None

    def _open(self) -> Any:
        """Open the file. Parquet needs random access, so all but a plain file is spooled."""
        source = self._source
        is_plain_file = not source.gzipped and source.size is not None and source.path != "-"
        return pa.OSFile(source.path) if is_plain_file else spooled(source.parts())


def _chunks(data: Any, offset: int) -> Iterator[Chunk]:
    metadata = pa.parquet.ParquetFile(data).metadata

    @lru_cache(3)
    def opened(*dictionaries: int) -> Any:
        return pa.parquet.ParquetFile(
            data,
            metadata=metadata,
            read_dictionary=dictionaries,
            buffer_size=2**20,
            pre_buffer=False,
        )

    texts = parquet_sizes.text_columns(metadata)
    reached = 0
    for index in range(metadata.num_row_groups):
        count = metadata.row_group(index).num_rows
        if not count or reached + count <= offset:
            reached += count
            continue
        batch_rows, dictionaries = parquet_sizes.plan(opened(), opened(*texts), index)
        for batch in opened(*dictionaries).iter_batches(batch_rows, [index], use_threads=False):
            for part in _bounded(batch):
                already_read = max(offset - reached, 0)
                reached += part.num_rows
                if reached > offset:
                    yield Chunk(pa.table(part).slice(already_read), reached)


def _bounded(batch: Any) -> Iterator[Any]:
    """Cut a batch whose dictionaries stand for too much into parts of about the usual size."""
    try:
        measure(pa.table(batch), _UNCUT_BYTES_MAX)
    except TooLargeError:
        yield from _cut(batch)
    else:
        yield batch


def _cut(batch: Any) -> Iterator[Any]:
    sizes = row_sizes(batch, WHOLE_BYTES_MAX)
    if sizes.max() > RECORD_BYTES_MAX:
        raise parquet_sizes.record_too_large()
    _, starts = np.unique(sizes.cumsum() // BATCH_BYTES_MAX, return_index=True)
    for start, stop in pairwise([*starts.tolist(), batch.num_rows]):
        yield batch.slice(start, stop - start)
