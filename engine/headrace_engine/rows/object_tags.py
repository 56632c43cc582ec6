"""Lets an object carry its own nulls through SQL and stored state, where a row's mark cannot follow.

A *tag* is an extra member of an object, which names the members that are null in it. Any other null
member is padding (see `null_padding.py`). A tag stays with its object whatever picks, collects or
converts that, and is turned back into a mark before a later stage sees the object.

Stateful stages store tags, so `TAG` must never change.
"""

from collections.abc import Collection, Iterator
from functools import lru_cache
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from headrace_dscl import shapes
from headrace_engine.rows import jsonrows, null_marks, null_padding, tables
from headrace_engine.rows.columns import contiguous
from headrace_engine.rows.null_marks import Entry, Kind, Path
from headrace_engine.rows.null_padding import ALL_IMPLIED, MARK
from headrace_engine.rows.tables import Column, Table

TAG = "\ufdd0own nulls"
"""Unicode keeps its first character out of text that programs exchange, for just such a use.

A hidden name will not do, because DuckDB takes no struct with a NUL in a name."""

_decode = msgspec.json.Decoder(float_hook=msgspec.Raw).decode


def may_hold_objects(arrow: Any) -> bool:
    if pa.types.is_list(arrow):
        return may_hold_objects(arrow.value_type)
    return bool(pa.types.is_struct(arrow) or arrow == tables.JSON)


# From marks to tags.


def with_tags(rows: Table, names: Collection[str]) -> Table:
    """Tag the objects within some columns, by the marks of their rows."""
    names = [name for name in names if null_padding.has_null_member(rows[name])]
    if not names:
        return rows
    marks = contiguous(null_padding.marked(tables.with_only(rows, names))[MARK])
    for name in names:
        rows = tables.with_column(rows, name, _tagged(rows[name], _all_below(marks, name)))
    return rows


def _tagged(values: Column, marks: Column) -> Column:
    """The paths in these marks start at the values."""
    if not may_hold_objects(values.type) or not pc.any(pc.not_equal(marks, "")).as_py():
        return values
    values = contiguous(values)
    if pa.types.is_list(values.type):
        lengths = pc.list_value_length(values)
        lists = zip(marks.to_pylist(), lengths.fill_null(0).to_pylist(), strict=True)
        of_items = [_below(mark, index) for mark, length in lists for index in range(length)]
        items = _tagged(values.flatten(), pa.array(of_items, pa.string()))
        return tables.list_column(lengths, items)
    if pa.types.is_struct(values.type) and shapes.can_be_struct([*values.type.names, TAG]):
        names = values.type.names
        members = {
            name: _tagged(member, _all_below(marks, name))
            for name, member in zip(names, values.flatten(), strict=True)
        }
        coded = marks.dictionary_encode()
        tags = [_listed(mark, names) or None for mark in coded.dictionary.to_pylist()]
        members[TAG] = pa.array(tags, pa.list_(pa.string())).take(coded.indices)
        return tables.struct_column(members, values.is_null())
    texts = [
        msgspec.json.encode(_tagged_value(_decode(text), mark)) if text and mark else text
        for text, mark in zip(_texts(values).to_pylist(), marks.to_pylist(), strict=True)
    ]
    return tables.as_json(pa.array(texts, pa.string()))


def _tagged_value(value: Any, mark: str) -> Any:
    if mark and type(value) is list:
        return [_tagged_value(item, _below(mark, index)) for index, item in enumerate(value)]
    if mark and type(value) is dict:
        members = {name: _tagged_value(inner, _below(mark, name)) for name, inner in value.items()}
        tag = _listed(mark, [name for name, inner in value.items() if inner is None])
        return members | {TAG: tag} if tag else members
    return value


def _listed(mark: str, names: list[str]) -> list[str]:
    """Return those of an object's members that are written if they are null."""
    paths = {entry.path for entry in null_marks.entries_of(mark)}
    return sorted(name for name in names if mark == ALL_IMPLIED or (name,) in paths)


@lru_cache(1024)
def _below(mark: str, step: str | int) -> str:
    """Return what a mark says about the nulls within one member or item, with paths from there."""
    entries = null_marks.entries_of(mark)
    if any(Entry(Kind.IMPLIED_WITHIN, path) in entries for path in ((), (step,))):
        return ALL_IMPLIED
    inner = (Entry(kind, path[1:]) for kind, path in entries if len(path) > 1 and path[0] == step)
    return null_marks.text_of(inner)


def _all_below(marks: Column, name: str) -> Column:
    coded = marks.dictionary_encode()
    inner = [_below(mark, name) for mark in coded.dictionary.to_pylist()]
    return pa.array(inner, pa.string()).take(coded.indices)


def _texts(values: Column) -> Column:
    as_json = values if values.type == tables.JSON else jsonrows.json_column(values, tags=True)
    return contiguous(as_json.cast(pa.string()))


# From tags to marks.


def without_tags(rows: Table, names: Collection[str]) -> Table:
    """Turn into marks the tags of columns that a stage has added. A null column is implied."""
    if not rows.num_rows:
        return rows
    needs_marks = MARK in rows.column_names or any(
        rows[name].null_count or may_hold_objects(rows[name].type) for name in names
    )
    if not needs_marks:
        return rows
    marks = {name: marks_of(rows[name], Entry(Kind.IMPLIED, (name,))) for name in names}
    for name in names:
        rows = tables.with_column(rows, name, _untagged(rows[name]))
    return null_padding.with_entries(rows, marks)


def marks_of(values: Column, whole: Entry) -> Column:
    """Return marks that have the entry for a whole column, and one for each null that is tagged."""
    marks = tables.repeat(whole.text, len(values))
    if not _may_have_tags(values.type):
        return marks
    texts = _texts(values)
    is_tagged = pc.match_substring(texts, TAG).fill_null(False)
    found = [
        null_marks.text_of([whole, *_entries(_decode(text), whole.path)])
        for text in texts.filter(is_tagged).to_pylist()
    ]
    return pc.replace_with_mask(marks, is_tagged, pa.array(found, pa.string()))


def _may_have_tags(arrow: Any) -> bool:
    fields = [arrow.field(index) for index in range(arrow.num_fields)]
    return arrow == tables.JSON or any(f.name == TAG or _may_have_tags(f.type) for f in fields)


def _entries(value: Any, path: Path) -> Iterator[Entry]:
    if type(value) is list:
        for index, item in enumerate(value):
            yield from _entries(item, (*path, index))
    elif type(value) is dict:
        tag = value.pop(TAG, None)
        for name in tag if type(tag) is list else ():
            if type(name) is str and value.get(name) is None:
                yield Entry(Kind.EXPLICIT, (*path, name))
        for name, inner in value.items():
            yield from _entries(inner, (*path, name))


def _untagged(values: Column) -> Column:
    if not _may_have_tags(values.type):
        return values
    values = contiguous(values)
    if pa.types.is_list(values.type):
        return tables.list_column(pc.list_value_length(values), _untagged(values.flatten()))
    if pa.types.is_struct(values.type) and values.type.names != [TAG]:
        pairs = zip(values.type.names, values.flatten(), strict=True)
        members = {name: _untagged(member) for name, member in pairs if name != TAG}
        return tables.struct_column(members, values.is_null())
    texts = _texts(values)
    is_tagged = pc.match_substring(texts, TAG).fill_null(False)
    plain = [
        msgspec.json.encode(_untagged_value(_decode(text)))
        for text in texts.filter(is_tagged).to_pylist()
    ]
    return tables.as_json(pc.replace_with_mask(texts, is_tagged, pa.array(plain, pa.string())))


def _untagged_value(value: Any) -> Any:
    if type(value) is dict:
        return {name: _untagged_value(inner) for name, inner in value.items() if name != TAG}
    return list(map(_untagged_value, value)) if type(value) is list else value
