"""Writes Python values in each input format, and reads them back from each output format."""

import io
import json
import re
from datetime import datetime
from decimal import Decimal

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

_encode = msgspec.json.Encoder(decimal_format="number").encode
_CELL = re.compile(r'("(?:[^"]|"")*"|[^",\n]*)(,|\n)')


def parse(text):
    """Parse JSON, with all the digits of its numbers."""
    return json.loads(text, parse_float=Decimal)


def as_json_lines(events):
    return b"".join(_encode(event) + b"\n" for event in events)


def as_json(events):
    return msgspec.json.format(_encode(events))


def as_csv(events, names, json_names):
    """Text is quoted, and so is each value of the fields in `json_names`, as JSON."""

    def cell(name, value):
        if value is None:
            return ""
        if name in json_names:
            value = _encode(value).decode()
        if isinstance(value, str):
            return '"' + value.replace('"', '""') + '"'
        return _encode(value).decode().strip('"')

    rows = [[cell(name, event.get(name)) for name in names] for event in events]
    return "".join(",".join(row) + "\n" for row in [names, *rows]).encode()


def _table(events, types):
    """A field that `types` lacks has the type of its values if they share one, and else is JSON."""
    columns = {}
    for name in dict.fromkeys(name for event in events for name in event):
        values = [event.get(name) for event in events]
        kinds = {type(value) for value in values if value is not None}
        if name in types or (len(kinds) <= 1 and not kinds & {dict, list}):
            columns[name] = pa.array(values, types.get(name))
        else:
            texts = [None if value is None else _encode(value).decode() for value in values]
            columns[name] = pa.array(texts, pa.json_())
    return pa.table(columns)


def as_parquet(events, types):
    pq.write_table(_table(events, types), file := io.BytesIO())
    return file.getvalue()


def as_arrow(events, types):
    table = _table(events, types)
    with pa.ipc.new_stream(file := io.BytesIO(), table.schema) as writer:
        writer.write_table(table)
    return file.getvalue()


def read_file(path):
    """Return the records of an output file, in the format that its suffix names."""
    if path.suffix == ".parquet":
        table = pq.ParquetFile(path).read()
        return [_parsed(row, pa.struct(table.schema)) for row in table.to_pylist()]
    if path.suffix == ".csv":
        header, *rows = _csv_rows(path.read_text())
        return [dict(zip(header, row, strict=True)) for row in rows]
    if path.suffix == ".json":
        return parse(path.read_text())
    return [parse(line) for line in path.read_bytes().splitlines()]


def _parsed(value, arrow):
    if isinstance(value, dict):
        return {field.name: _parsed(value[field.name], field.type) for field in arrow}
    if isinstance(value, list):
        return [_parsed(item, arrow.value_type) for item in value]
    return parse(value) if value and isinstance(arrow, pa.JsonType) else value


def _csv_rows(text):
    row = []
    for cell, ending in _CELL.findall(text):
        if not cell.startswith('"'):
            row.append(parse(cell or "null"))
        else:
            content = cell[1:-1].replace('""', '"')
            row.append(parse(content) if content.startswith(("[", "{")) else content)
        if ending == "\n":
            yield row
            row = []


def meaning(value):
    """Return what a value means: 7 is 7.0 but not true, a time is its instant, and null is absence."""
    if isinstance(value, dict):
        return {name: meaning(inner) for name, inner in value.items() if inner is not None}
    if isinstance(value, list | tuple):
        return [meaning(inner) for inner in value]
    if isinstance(value, bool):
        return ("boolean", value)
    if isinstance(value, int | float | Decimal):
        return Decimal(str(value))
    if isinstance(value, str) and re.match(r"\d{4}-\d\d-\d\dT", value):
        return datetime.fromisoformat(value)
    return value
