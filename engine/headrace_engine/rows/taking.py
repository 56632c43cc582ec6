"""Takes a few rows from a large table that is in chunks."""

from itertools import accumulate, pairwise

import pyarrow as pa
import pyarrow.compute as pc

from headrace_engine.rows.schema import Column, Table

_ROWS_PER_CHUNK_MIN = 4096
"""For smaller chunks, joining them costs less than a call for each."""


def take(rows: Table, indices: Column) -> Table:
    """Do as `Table.take`, which would first copy all of each column into one chunk."""
    if rows.num_rows < 2 * _ROWS_PER_CHUNK_MIN:
        return rows.take(indices)
    chunks = rows.to_batches()
    if len(chunks) == 1 or rows.num_rows < len(chunks) * _ROWS_PER_CHUNK_MIN:
        return rows.take(indices)
    order = pc.sort_indices(indices).cast(pa.int64())
    rising = indices.take(order).cast(pa.int64())
    starts = list(accumulate(map(len, chunks), initial=0))
    spans = pairwise(pc.search_sorted(rising, pa.array(starts)).to_pylist())
    parts = [
        chunk.take(pc.subtract(rising[first:stop], start))
        for chunk, start, (first, stop) in zip(chunks, starts, spans, strict=False)
        if first < stop
    ]
    return pa.Table.from_batches(parts, rows.schema).take(pc.inverse_permutation(order))
