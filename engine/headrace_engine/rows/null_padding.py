"""Keeps absent fields apart from null fields, although the rows of a table share its columns.

A row is *padded* with NULL for the fields and members that only other rows have. Such a row has a
mark (see `null_marks.py`) in the hidden column `MARK`, which lists its own nulls. In a row without a
mark, every null is its own. So a table needs no such column unless its events differ in their fields.

Expressions ignore marks. `event_json.py` and the PostgreSQL sink read them.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from headrace_engine.rows import null_marks, tables
from headrace_engine.rows.columns import contiguous
from headrace_engine.rows.null_marks import WRITTEN_AS_NULL, Entry, Kind, Path
from headrace_engine.rows.tables import Column, Table

type Sources = Mapping[str, tuple[str, ...] | None]
"""For each of some columns: the path that it copies, or None if it is computed."""

MARK = tables.HIDDEN + "nulls"

ALL_IMPLIED = Entry(Kind.IMPLIED_WITHIN, ()).text
"""The mark of a row of which it is not known which nulls are padding."""
_MAY_HAVE_NULL = r"(?i):\s*(null|-?nan|-?inf|[-.0-9]+e\+?[0-9]{3})"
_NESTED = ("struct", "list", "json")
_decode = msgspec.json.Decoder(float_hook=float).decode


# Making marks.


def of_lines(
    table: Table, texts: Column, records: Callable[[Column], Iterable[Mapping[str, Any]]]
) -> Table:
    """Mark a table that has been parsed from these lines, unless it cannot have any padding.

    `records` gives the records of the lines that a mask selects.
    """
    if not may_be_padded(table):
        return table
    names = tables.visible(table)
    entries = [(name, Entry(Kind.EXPLICIT, (name,)).text) for name in names]
    nested = [name for name in names if tables.shape_of(table[name].type).kind in _NESTED]

    def mark_of(record: Mapping[str, Any]) -> str:
        get = record.get
        mark = "".join([text for name, text in entries if get(name, "") in WRITTEN_AS_NULL])
        for name in nested:
            mark += null_marks.text_of(null_marks.explicit_nulls(get(name), (name,)))
        return mark

    is_suspect = pc.match_substring_regex(texts, _MAY_HAVE_NULL)
    return table.append_column(MARK, _placed(map(mark_of, records(is_suspect)), is_suspect))


def table_of(records: Sequence[Mapping[str, Any]], arrived: int) -> Table:
    """Make a table of events as `tables.table_of` does, and mark the rows that this pads."""
    table = tables.table_of(records, arrived)
    if not may_be_padded(table):
        return table
    return table.append_column(MARK, marks_of_records(records))


def marks_of_records(records: Iterable[Mapping[str, Any]]) -> Column:
    marks = (null_marks.text_of(null_marks.explicit_nulls(record, ())) for record in records)
    return pa.array(marks, pa.string())


def may_be_padded(table: Table) -> bool:
    """Return whether a table has a null field or member."""
    columns = (table[name] for name in tables.visible(table))
    return any(values.null_count or has_null_member(values) for values in columns)


def has_null_member(values: Column) -> bool:
    """Return whether an object within a column may have a null member."""
    if pa.types.is_list(values.type):
        return has_null_member(pc.list_flatten(values))
    if pa.types.is_struct(values.type):
        return any(
            member.null_count > values.null_count or has_null_member(member)
            for member in values.flatten()
        )
    if values.type == tables.JSON:
        return bool(pc.any(pc.match_substring(values.cast(pa.string()), "null")).as_py())
    return False


def marked(table: Table) -> Table:
    """Give each row a mark that has none. Do so before a table gains padding."""
    known = table[MARK] if MARK in table.column_names else None
    if known is not None and not known.null_count:
        return table
    marks = _own_nulls(table, tables.visible(table))
    return tables.with_column(table, MARK, marks if known is None else pc.coalesce(known, marks))


def _own_nulls(table: Table, names: Iterable[str]) -> Column:
    """Return marks that list all the nulls of some columns."""
    blank = tables.repeat("", table.num_rows)
    pieces = [piece for name in names for piece in _entries((name,), table[name], None)]
    return pc.binary_join_element_wise(*pieces, "") if pieces else blank


def _entries(path: Path, values: Column, parents: Column | None) -> Iterator[Column]:
    """Yield columns of entries, or of empty text, for the nulls at and within a path."""
    if values.null_count > (0 if parents is None else parents.null_count):
        is_null = values.is_null()
        is_own = is_null if parents is None else pc.and_(is_null, parents.is_valid())
        yield pc.if_else(is_own, Entry(Kind.EXPLICIT, path).text, "")
    if pa.types.is_struct(values.type):
        for name, member in zip(values.type.names, values.flatten(), strict=True):
            yield from _entries((*path, name), member, values)
    elif pa.types.is_floating(values.type):
        if pc.any(is_not_finite := pc.invert(pc.is_finite(values)).fill_null(False)).as_py():
            yield pc.if_else(is_not_finite, Entry(Kind.EXPLICIT, path).text, "")
    elif has_null_member(values):
        from headrace_engine.rows.jsonrows import json_column  # It imports DuckDB.

        def entries_in(text: str) -> str:
            return null_marks.text_of(null_marks.explicit_nulls(_decode(text), path))

        texts = contiguous(json_column(values).cast(pa.string()))
        has_null = pc.match_substring(texts, "null").fill_null(False)
        yield _placed(map(entries_in, texts.filter(has_null).to_pylist()), has_null)


def _placed(marks: Iterable[str], is_chosen: Column) -> Column:
    """Return a column with these marks in the chosen rows, and empty text in the others."""
    blank = tables.repeat("", len(is_chosen))
    return pc.replace_with_mask(blank, is_chosen, pa.array(marks, pa.string()))


def concat_events(parts: Iterable[Table]) -> Table:
    """Concatenate tables of events, and mark the rows that this pads."""
    given = list(parts)
    given = [part for part in given if part.num_rows] or given
    if all(part.schema == given[0].schema for part in given[1:]):
        return tables.concat_unmarked(given)
    schemas = [part.schema.serialize().to_pybytes() for part in given]
    distinct = dict(zip(schemas, given, strict=True))
    paths = {key: _paths(part) for key, part in distinct.items()}
    count = len(set().union(*paths.values()))
    return tables.concat_unmarked(
        marked(part) if len(paths[key]) < count else part
        for key, part in zip(schemas, given, strict=True)
    )


def _paths(table: Table) -> set[Path]:
    """Return the paths of a table's fields and their members. All items have the index 0."""

    def within(path: Path, arrow: Any) -> Iterator[Path]:
        if pa.types.is_list(arrow):
            yield from within((*path, 0), arrow.value_type)
        elif pa.types.is_struct(arrow):
            for member in arrow:
                yield (*path, member.name)
                yield from within((*path, member.name), member.type)

    fields = [field for field in table.schema if not field.name.startswith(tables.HIDDEN)]
    return set(within((), pa.struct(fields)))


# Changing marks along with their rows.


def implied(table: Table, names: Collection[str]) -> Table:
    """Have some fields written even where they are absent. Call this before adding their columns."""
    if not set(names) <= set(table.column_names):
        table = marked(table)
    added = [Entry(Kind.IMPLIED, (name,)) for name in names]
    return _rewritten(table, lambda entries: [*entries, *added]) if added else table


def assigned(table: Table, assignments: Sequence[Sources]) -> Table:
    """Change the marks for columns that are about to be set, by one assignment after another.

    Call `settled` once they are.
    """
    known = _paths(table)
    for sources in assignments:
        if any(source is not None and source not in known for source in sources.values()):
            table = marked(table)
        table = _rewritten(table, partial(_after_assignment, sources))
        known |= {(name,) for name in sources}
    return table


def _after_assignment(sources: Sources, entries: list[Entry]) -> Iterator[Entry]:
    yield from (entry for entry in entries if not entry.path or entry.path[0] not in sources)
    for name, source in sources.items():
        if source is None:
            yield from (Entry(Kind.EXPLICIT, (name,)), Entry(Kind.IMPLIED_WITHIN, (name,)))
            continue
        yield Entry(Kind.IMPLIED, (name,))
        wanted = [step.lower() for step in source]
        for kind, path in entries:
            steps = [str(step).lower() for step in path]
            covers_source = kind is Kind.IMPLIED_WITHIN and wanted[: len(steps)] == steps
            if covers_source or steps[: len(wanted)] == wanted:
                yield Entry(kind, (name, *path[len(wanted) :]))


def settled(table: Table) -> Table:
    """List the null members of computed objects, so that padding which they get later stands out.

    `assigned` cannot do that, as it comes before they are computed.
    """
    if MARK not in table.column_names:
        return table
    for name in tables.visible(table):
        values = table[name]
        if tables.shape_of(values.type).kind not in _NESTED:
            continue
        within = Entry(Kind.IMPLIED_WITHIN, (name,)).text
        is_open = pc.match_substring(table[MARK], within)
        if pc.any(is_open).as_py():
            rest = pc.replace_substring(table[MARK], within, Entry(Kind.IMPLIED, (name,)).text)
            listed = pc.binary_join_element_wise(rest, *_entries((name,), values, values), "")
            table = tables.with_column(table, MARK, pc.if_else(is_open, listed, table[MARK]))
    return table


def with_entries(table: Table, entries: Mapping[str, Column]) -> Table:
    """Replace all that the marks say about some columns. `entries` has the new text for each."""

    def of_others(given: list[Entry]) -> list[Entry]:
        return [entry for entry in given if not entry.path or entry.path[0] not in entries]

    others = _rewritten(marked(table.drop_columns(list(entries))), of_others)[MARK]
    marks = pc.binary_join_element_wise(others, *entries.values(), "")
    return tables.with_column(table, MARK, marks)


def with_implied_fields(table: Table) -> Table:
    """Have every field written, and none as an explicit null. Members of objects stay as they are."""
    if not may_be_padded(table):
        return unmarked(table)
    fields = [Entry(Kind.IMPLIED, (name,)) for name in tables.visible(table)]

    def changed(entries: list[Entry]) -> list[Entry]:
        within = [e for e in entries if len(e.path) > 1 or e.kind is Kind.IMPLIED_WITHIN]
        return [*fields, *within]

    return _rewritten(marked(table), changed)


def marks_within(rows: Table, name: str, implied_names: Iterable[str]) -> Column:
    """Return the marks of new events, whose field `name` is one of these rows as an object.

    Every null within their fields `implied_names` is written.
    """
    others = [Entry(Kind.IMPLIED_WITHIN, (other,)) for other in implied_names]

    def nested(entries: list[Entry]) -> list[Entry]:
        return [*others, *(Entry(kind, (name, *path)) for kind, path in entries)]

    return _rewritten(marked(rows), nested)[MARK]


def marks_of_pairs(left: Table, name: str, right: Table | None) -> Column:
    """Return the marks of rows that get the rows of `right` as their field `name`, or else null."""

    def others(entries: list[Entry]) -> list[Entry]:
        return [*(e for e in entries if e.path[:1] != (name,)), Entry(Kind.IMPLIED, (name,))]

    marks = _rewritten(marked(left), others)[MARK]
    return marks if right is None else _joined(marks, marks_within(right, name, ()))


def marks_of_items(rows: Table, source: str, name: str, sizes: Column, indices: Column) -> Column:
    """Return the marks of copies of rows, each with one item of its list as the field `name`.

    `source` is the lists' dotted path, `sizes` has their lengths, and `indices` each copy's row.
    """
    wanted = source.lower()
    own = Entry(Kind.EXPLICIT, (name,))
    within = Entry(Kind.IMPLIED_WITHIN, (name,))

    def dotted(path: Path) -> str:
        return ".".join(map(str, path)).lower()

    def of_every_copy(entries: list[Entry]) -> Iterator[Entry]:
        yield own
        for entry in entries:
            if entry.kind is Kind.IMPLIED_WITHIN and f"{wanted}.".startswith(
                f"{dotted(entry.path)}."
            ):
                yield within
            is_cleared = name.lower() == wanted and dotted(entry.path).startswith(f"{wanted}.")
            if entry.path[:1] != (name,) and not is_cleared:
                yield entry

    @cache
    def by_item(mark: str) -> dict[int, str]:
        found: dict[int, str] = defaultdict(str)
        for kind, path in sorted(null_marks.entries_of(mark), key=str):
            depth = next((i for i, step in enumerate(path) if type(step) is int), 0)
            if depth and dotted(path[:depth]) == wanted:
                found[int(path[depth])] += Entry(kind, (name, *path[depth + 1 :])).text
        return found

    rows = marked(rows)
    marks = _rewritten(rows, of_every_copy)[MARK].take(indices)
    if not any(map(by_item, pc.unique(rows[MARK]).to_pylist())):
        return marks
    lists = zip(map(by_item, rows[MARK].to_pylist()), sizes.to_pylist(), strict=True)
    items = [found.get(number, "") for found, size in lists for number in range(size)]
    return _joined(marks, pa.array(items, pa.string()))


def completed(rows: Table, whole: Table) -> Table:
    """Give rows the columns that they lack from `whole`, which has a row for each of them."""
    lacking = set(tables.visible(whole)).difference(rows.column_names)

    def of_lacking(entries: list[Entry]) -> list[Entry]:
        return [entry for entry in entries if not entry.path or entry.path[0] in lacking]

    marks = _joined(marked(rows)[MARK], _rewritten(marked(whole), of_lacking)[MARK])
    return pa.table(tables.columns_of(whole) | tables.columns_of(rows) | {MARK: marks})


def _joined(marks: Column, more: Column | str) -> Column:
    return pc.binary_join_element_wise(marks, more, "")


def _rewritten(table: Table, change: Callable[[list[Entry]], Iterable[Entry]]) -> Table:
    """Change each distinct mark."""
    if MARK not in table.column_names:
        return table
    coded = table[MARK].combine_chunks().dictionary_encode()
    changed = [
        null_marks.text_of(change(sorted(null_marks.entries_of(mark), key=str)))
        for mark in coded.dictionary.to_pylist()
    ]
    return tables.with_column(table, MARK, pa.array(changed, pa.string()).take(coded.indices))


def with_marks_column(table: Table) -> Table:
    """Give a table the column `MARK`, by which `after_stage` tells if a stage passes its rows on."""
    if MARK in table.column_names:
        return table
    return table.append_column(MARK, pa.nulls(table.num_rows, pa.string()))


def from_state(rows: Table) -> Table:
    """Mark rows that a stage has stored. Those of format 1 have no marks, and may have been padded."""
    rows = with_marks_column(rows)
    return tables.with_column(rows, MARK, rows[MARK].fill_null(ALL_IMPLIED))


def after_stage(output: Table, given: Collection[str]) -> Table:
    """Mark the output of a stage that knows nothing of marks. `given` are its input's columns.

    Of the columns that it has added, and of all columns if it has made new rows, it is not known
    which nulls are padding. Those are implied.
    """
    names = tables.visible(output)
    if MARK not in output.column_names:
        # Each is named, so that fields which these rows are padded with later stand out.
        with_nulls = [n for n in names if output[n].null_count or has_null_member(output[n])]
        if not any(output[name].null_count for name in with_nulls):
            return output
        mark = null_marks.text_of(Entry(Kind.IMPLIED_WITHIN, (name,)) for name in with_nulls)
        return settled(output.append_column(MARK, tables.repeat(mark, output.num_rows)))
    added = [name for name in names if name not in given]
    has_marks = output[MARK].null_count < output.num_rows
    if not has_marks and not any(output[name].null_count for name in added):
        return unmarked(output)
    marks = marked(output.drop_columns(added))[MARK]
    entries = null_marks.text_of(Entry(Kind.IMPLIED_WITHIN, (name,)) for name in added)
    return tables.with_column(output, MARK, _joined(marks, entries))


def tidied(table: Table) -> Table:
    """Drop the marks of a table that has no nulls for them to tell apart."""
    return unmarked(table) if MARK in table.column_names and not may_be_padded(table) else table


def unmarked(table: Table) -> Table:
    return table.drop_columns(MARK) if MARK in table.column_names else table


# Reading marks.


def with_own_fields(table: Table, known: Collection[str] = ()) -> Table:
    """Return only the fields that some row has, in the order in which they first occur.

    The fields that are `known` are not looked for, and come first.
    """
    names = tables.visible(table)
    if MARK not in table.column_names:
        return table.select(names)

    def first_row(name: str) -> int:
        is_written = pc.or_(
            pc.match_substring(table[MARK], null_marks.path_text((name,))),
            pc.match_substring(table[MARK], ALL_IMPLIED),
        )
        has_field = pc.or_(table[name].is_valid(), is_written.fill_null(True))
        return int(pc.index(has_field, True).as_py())

    firsts = {name: first_row(name) for name in names if name not in known}
    found = sorted((name for name, row in firsts.items() if row >= 0), key=firsts.__getitem__)
    return table.select([*(name for name in names if name in known), *found])


def is_explicit_null(table: Table, name: str) -> Column:
    """Return for each row whether it has a field, and that is null."""
    is_null = table[name].is_null()
    if MARK not in table.column_names:
        return is_null
    is_listed = pc.match_substring(table[MARK], Entry(Kind.EXPLICIT, (name,)).text)
    return pc.and_(is_null, is_listed.fill_null(True))
