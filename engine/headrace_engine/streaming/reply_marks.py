"""Decides which nulls in a service's reply are written, and which are explicit.

Each null is judged by the *origin* of its row: the row that was sent, and that the service has made
it from. See `rows/null_padding.py` for marks.

| In the origin, the field was | A null in the reply is |
| --- | --- |
| a value or an explicit null | explicit |
| absent | left out if a frame has it, as a frame has every column. Otherwise it is implied. |
| an implied null, or the origin is unknown | implied |
"""

import pyarrow as pa
import pyarrow.compute as pc

from headrace_engine.rows import columns, null_marks, null_padding, tables
from headrace_engine.rows.null_marks import Entry, Kind, Path
from headrace_engine.rows.null_padding import MARK
from headrace_engine.rows.tables import Column, Table


def with_marks(received: Table, sent: Table, origins: Column | None = None) -> Table:
    """Mark the rows of a reply. They have marks already if they came as objects, and not in a frame.

    `origins` has the index in `sent` of each row's origin, if that is known.
    """
    if not null_padding.may_be_padded(received):
        return null_padding.unmarked(received)
    is_frame = MARK not in received.column_names
    sent_names = set(tables.visible(sent))

    def mark_of(nulls: str, origin_mark: str | None, origin_nulls: str | None) -> str:
        paths = sorted({entry.path for entry in null_marks.entries_of(nulls)}, key=str)
        if origin_mark is None or origin_nulls is None:
            return null_marks.text_of(Entry(Kind.IMPLIED, path) for path in paths)
        own = null_marks.entries_of(origin_mark)
        were_null = {entry.path for entry in null_marks.entries_of(origin_nulls)}
        entries = []
        for path in paths:
            outer = _prefixes(path)
            is_implied = any(Entry(Kind.IMPLIED_WITHIN, each) in own for each in outer)
            if Entry(Kind.EXPLICIT, path) in own:
                entries.append(Entry(Kind.EXPLICIT, path))
            elif is_implied or Entry(Kind.IMPLIED, path) in own or path[0] not in sent_names:
                entries.append(Entry(Kind.IMPLIED, path))
            elif were_null.isdisjoint(outer):
                entries.append(Entry(Kind.EXPLICIT, path))
            elif not is_frame:
                entries.append(Entry(Kind.IMPLIED, path))
        return null_marks.text_of(entries)

    if origins is None:
        origins = _origins(received, sent)
    facts = [
        null_padding.marked(received)[MARK],
        null_padding.marked(sent)[MARK].take(origins),
        null_padding.marked(null_padding.unmarked(sent))[MARK].take(origins),
    ]
    # Rows that are alike in all three are judged once.
    kinds = pc.binary_join_element_wise(*(each.fill_null("?") for each in facts), "\0")
    coded = columns.contiguous(kinds).dictionary_encode()
    examples = pc.index_in(coded.dictionary, columns.contiguous(kinds))
    marks = map(mark_of, *(each.take(examples).to_pylist() for each in facts), strict=True)
    return tables.with_column(received, MARK, pa.array(marks, pa.string()).take(coded.indices))


def _prefixes(path: Path) -> list[Path]:
    return [path[:length] for length in range(len(path) + 1)]


def _origins(received: Table, sent: Table) -> Column:
    """Return for each row the index of its origin, or NULL.

    A service may drop, repeat, reorder and change rows. So rows are paired by the columns in which it
    has made no new value. Failing that, they are paired by position if there are as many.
    """
    count = received.num_rows
    shared = [name for name in tables.visible(sent) if name in received.column_names]
    own = tables.indices(count) if count == sent.num_rows else pa.nulls(count, pa.int64())
    if count == sent.num_rows and received.select(shared).equals(sent.select(shared)):
        return own
    kept = []
    for name in shared:
        after, before = (columns.key_text([rows[name]], len(rows)) for rows in (received, sent))
        if after.equals(before) and len(pc.unique(before)) == count:
            return own  # This column tells the rows apart, and none has moved.
        if pc.all(pc.is_in(after, before)).as_py():
            kept.append((after, before))
    if not kept:
        return own
    after, before = (pc.binary_join_element_wise(*side, "\0") for side in zip(*kept, strict=True))
    first = pc.coalesce(pc.index_in(after, before).cast(pa.int64()), own)
    return pc.if_else(pc.equal(after, before), own, first) if count == sent.num_rows else first
