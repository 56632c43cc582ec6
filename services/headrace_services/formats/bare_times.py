"""Applies `<stream timezone>` to the times in a table that name no zone.

This happens once, at ingest, and the event is stored with its times in UTC. So it reads the same in
every stage, query and derived stream, whatever is declared later.
"""

import pyarrow as pa
import pyarrow.compute as pc

from headrace_engine.rows import tables, zones
from headrace_engine.rows.columns import contiguous
from headrace_engine.rows.tables import Column, Table
from headrace_engine.rows.times import TimeReader
from headrace_services.formats.declared import Declared

_MAY_BE_TIME = r"^.{5,40}\d(:|[Tt])\d\d.{0,60}$"
_FRACTION = r":\d\d:\d\d[.,](?P<digits>\d+)"
_ODD_ZONE = "+00:01"
"""A time that reads the same here as in the stream's zone has a zone of its own."""
_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}


def with_zone(table: Table, declared: Declared) -> Table:
    """Convert each bare time to UTC, at any depth. Text stays text, and a timestamp gains a zone.

    Call this before `tables.normalise`, which takes a timestamp without a zone for UTC. Text in a
    declared field is left to that declaration, unless its type is `json`.
    """
    if not declared.timezone:
        return table
    for index, field in enumerate(table.schema):
        if not field.name.startswith(tables.HIDDEN):
            values = _field(field.name, table.column(index), declared)
            table = table.set_column(index, field.name, values)
    return table


def _field(path: str, values: Column, declared: Declared) -> Column:
    """Convert a column or a member of one, but for what is left to a declaration."""
    arrow = values.type
    type_name = declared.types.get(path, "json")
    if type_name == "date" or (type_name != "json" and not pa.types.is_timestamp(arrow)):
        return values
    values = contiguous(values)
    if pa.types.is_struct(arrow) and arrow.num_fields:
        named = zip(arrow.names, values.flatten(), strict=True)
        members = [_field(f"{path}.{name}", member, declared) for name, member in named]
        return pa.StructArray.from_arrays(members, arrow.names, mask=values.is_null())
    return _converted(values, declared.timezone)


def _converted(values: Column, zone: str) -> Column:
    arrow = values.type
    if values.null_count == len(values):
        return values
    if arrow == tables.JSON:
        return tables.as_json(_in_json(values.cast(pa.string()), zone))
    if arrow in (pa.string(), pa.large_string(), pa.string_view()):
        texts = values.cast(pa.string())
        return pc.coalesce(_utc_texts(texts, zone), texts)
    if pa.types.is_timestamp(arrow) and not arrow.tz:
        return _zoned(values, zone)
    if pa.types.is_dictionary(arrow):
        return _converted(values.dictionary_decode(), zone)
    if pa.types.is_struct(arrow) and arrow.num_fields:
        members = [_converted(member, zone) for member in values.flatten()]
        return pa.StructArray.from_arrays(members, arrow.names, mask=values.is_null())
    if pa.types.is_map(arrow):
        items = _converted(values.items, zone)
        return pa.MapArray.from_arrays(_offsets(values), values.keys, items, mask=values.is_null())
    if pa.types.is_large_list(arrow) or pa.types.is_fixed_size_list(arrow):
        return _converted(values.cast(pa.list_(arrow.value_type)), zone)
    if pa.types.is_list(arrow):
        items = _converted(values.values, zone)
        return pa.ListArray.from_arrays(_offsets(values), items, mask=values.is_null())
    return values


def _offsets(lists: Column) -> Column:
    """Return a copy of the offsets, as Arrow cannot combine a slice of them with a mask."""
    return pa.concat_arrays([lists.offsets])


def _zoned(clocks: Column, zone: str) -> Column:
    """Give timestamps a zone, and keep their unit."""
    clocks_us = TimeReader().read(clocks).cast(pa.int64())
    offsets_s = pc.divide(pc.subtract(clocks_us, zones.from_clock(clocks_us, zone)), 10**6)
    unit = clocks.type.unit
    times = pc.subtract(clocks.cast(pa.int64()), pc.multiply(offsets_s, _PER_SECOND[unit]))
    return times.cast(pa.timestamp(unit, "UTC"))


def _utc_texts(texts: Column, zone: str) -> Column:
    """Return RFC 3339 for each text that takes the zone to be read, and NULL for all others."""
    candidates = pc.if_else(pc.match_substring_regex(texts, _MAY_BE_TIME), texts, None)
    if candidates.null_count == len(candidates):
        return candidates
    times = TimeReader(zone).read(candidates)
    has_own_zone = pc.fill_null(pc.equal(times, TimeReader(_ODD_ZONE).read(candidates)), False)
    iso = pc.if_else(has_own_zone, None, times).cast(pa.timestamp("us")).cast(pa.string())
    if iso.null_count == len(iso):
        return iso
    # The fraction keeps its digits, also those below a microsecond.
    written = pc.struct_field(pc.extract_regex(candidates, _FRACTION), 0)
    digits = pc.coalesce(written, pc.ascii_rtrim(pc.utf8_slice_codeunits(iso, 20), "0"))
    fraction = pc.ascii_rtrim(pc.binary_join_element_wise(".", digits, ""), ".")
    seconds = pc.utf8_replace_slice(pc.utf8_slice_codeunits(iso, 0, 19), 10, 11, "T")
    return pc.binary_join_element_wise(seconds, fraction, "Z", "")


def _in_json(texts: Column, zone: str) -> Column:
    """Convert the strings within JSON texts. All else stays as it is written."""
    split = pc.split_pattern(texts, '"')
    pieces = split.values
    blank = pa.array([""])
    follows_escape = pc.ends_with(pa.concat_arrays([blank, pieces[:-1]]), "\\")
    is_key = pc.match_substring_regex(pa.concat_arrays([pieces[1:], blank]), r"^\s*:")
    strings = pc.if_else(pc.or_(follows_escape, is_key), None, pieces)
    converted = pc.coalesce(_utc_texts(pc.replace_substring(strings, "\\/", "/"), zone), pieces)
    return pc.binary_join(
        pa.ListArray.from_arrays(split.offsets, converted, mask=texts.is_null()), '"'
    )
