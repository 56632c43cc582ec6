"""Turns CloudEvents 1.0 over HTTP into rows: the fields of the data, and the attributes as `ce_…`.

The HTTP binding has three modes. In structured and batched mode the body holds whole events, in
the JSON format. In binary mode the attributes are `ce-` headers, and the body is the data.
"""

import base64
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import unquote_to_bytes

import msgspec
import pyarrow as pa
from msgspec import Raw

from headrace_engine.rows import json_nesting, tables
from headrace_services.formats import json_array_lines, json_arrays
from headrace_services.formats.byte_source import MemorySource
from headrace_services.formats.declared import Declared
from headrace_services.formats.jsonlines import JsonLines
from headrace_services.formats.records import Decoded, InputError

STRUCTURED = "application/cloudevents+json"
BATCHED = "application/cloudevents-batch+json"

Attributes = Mapping[str, Any]
"""An event's attributes by name. An extension may have any name."""
_Row = dict[str, Any]

_ENVELOPE = -1
"""The data of an event lies one level deeper than in its row."""
_HEADER_PREFIX = "ce-"
_CORE_COLUMNS = {name: f"ce_{name}" for name in ("id", "source", "type", "subject", "time")}
_QUOTED_STRING = re.compile(r'"((?:[^"\\]|\\.)*)"')
_CHARSET = re.compile(r';\s*charset="?([^";\s]+)', re.IGNORECASE)
_UNREADABLE = (ValueError, LookupError)
"""What bad JSON, bad base64, bad text and an unknown charset raise."""

_encoder = msgspec.json.Encoder()
_decode = msgspec.json.Decoder(float_hook=Raw).decode
"""Numbers stay as they were written, so that the stream's reader sees all their digits."""


def is_binary_mode(media_type: str, headers: Mapping[str, str]) -> bool:
    """Return whether a request is one event with its attributes in `headers`, which ignore case.

    The media type decides first, as a structured event may repeat its attributes as headers.
    """
    return "ce-specversion" in headers and not media_type.startswith("application/cloudevents")


def header_attributes(headers: Mapping[str, str]) -> Attributes:
    """Return the attributes of an event in binary mode."""
    attributes = {}
    for header, value in headers.items():
        name = header.lower()
        if name.startswith(_HEADER_PREFIX):
            attributes[name.removeprefix(_HEADER_PREFIX)] = _header_text(name, value)
    if "Content-Type" in headers:
        attributes["datacontenttype"] = headers["Content-Type"]
    return attributes


def _header_text(name: str, value: str) -> str:
    """Undo HTTP's quoting, and then one round of percent-encoding."""
    if quoted := _QUOTED_STRING.fullmatch(value):
        value = re.sub(r"\\(.)", r"\1", quoted[1])
    try:
        return unquote_to_bytes(value).decode()
    except UnicodeError:
        raise InputError(f"the header {name} is not percent-encoded UTF-8") from None


def binary_line(attributes: Attributes, body: bytes) -> bytes:
    """Return an event in binary mode as a line of JSON."""
    try:
        if "datacontenttype" not in attributes:
            # JSON is the default of the JSON format, and some SDKs leave it unsaid in this mode too.
            with suppress(*_UNREADABLE):
                return _encoder.encode(_row(_object(_data(body)), attributes)) + b"\n"
        fields = _fields_of_bytes(body, attributes.get("datacontenttype"))
        return _encoder.encode(_row(fields, attributes)) + b"\n"
    except _UNREADABLE as error:
        raise InputError(f"the CloudEvent's data does not fit its Content-Type: {error}") from None


def structured_lines(body: bytes) -> bytes:
    """Return an event in the JSON format, or an array of them, as JSON Lines."""
    if len(body) <= json_array_lines.BLOCK_BYTES or not re.match(rb"\s*\[", body):
        return _structured_lines(body, 1)
    # Decoded events take many times their size, so a large batch is decoded a block at a time.
    converted = []
    first_number = 1
    try:
        for lines in filter(None, json_array_lines.as_lines([body])):
            block = b"[%b]" % lines[:-1].replace(b"\n", b",")
            converted.append(_structured_lines(block, first_number))
            first_number += lines.count(b"\n")
    except ValueError as error:
        raise InputError(f"it is not a CloudEvent in JSON: {error}") from None
    return b"".join(converted)


def _structured_lines(body: bytes, first_number: int) -> bytes:
    try:
        value = _events(body)
    except _UNREADABLE as error:
        raise InputError(f"it is not a CloudEvent in JSON: {error}") from None
    events = value if isinstance(value, list) else [value]
    rows: list[_Row | Raw] = []
    for number, event in enumerate(events, first_number):
        try:
            rows.append(event if _is_too_deep(event) else _structured_row(_object(event)))
        except _UNREADABLE as error:
            raise InputError(f"event {number} is not a CloudEvent: {error}") from None
    return _encoder.encode_lines(rows)


def _events(body: bytes) -> Any:
    """Decode events. One that is too deep stays a text, which becomes a dead letter."""
    if not json_nesting.is_too_deep(body, _ENVELOPE):
        return _decode(body)
    texts = map(bytes, json_arrays.records_in(body))
    return [
        _on_one_line(text) if json_nesting.is_too_deep(text, _ENVELOPE) else _decode(text)
        for text in texts
    ]


def _is_too_deep(event: Any) -> bool:
    return isinstance(event, Raw) and json_nesting.is_too_deep(bytes(event))


def _data(text: bytes) -> Any:
    """Decode an event's data. If it is too deep it stays a text, and its row is a dead letter."""
    return {"data": _on_one_line(text)} if json_nesting.is_too_deep(text) else _decode(text)


def _on_one_line(text: bytes) -> Raw:
    return Raw(text.replace(b"\n", b" "))


def _object(value: Any) -> _Row:
    if not isinstance(value, dict):
        raise ValueError("it is not a JSON object")
    return value


def _structured_row(event: _Row) -> _Row:
    data = event.pop("data", None)
    data_base64 = event.pop("data_base64", None)
    if data_base64 is None:
        return _row(_fields_of_json(data), event)
    if data is not None:
        raise ValueError("it has both data and data_base64")
    try:
        content = base64.b64decode(data_base64, validate=True)
    except ValueError, TypeError:
        raise ValueError("its data_base64 is not base64") from None
    return _row(_fields_of_bytes(content, event.get("datacontenttype")), event)


def _fields_of_json(data: Any) -> _Row:
    return data if isinstance(data, dict) else {"data": data}


def _fields_of_bytes(data: bytes, content_type: object) -> _Row:
    if not data:
        return {"data": None}
    named = _CHARSET.search(str(content_type))
    charset = named[1] if named else "utf-8"
    if _is_json(content_type):
        return _fields_of_json(_data(data.decode(charset).removeprefix("\ufeff").encode()))
    if _is_text(content_type):
        return {"data": data.decode(charset)}
    return {"data_base64": base64.b64encode(data).decode()}


def _media_type(content_type: object) -> str:
    return str(content_type or "").partition(";")[0].strip().lower()


def _is_json(content_type: object) -> bool:
    return _media_type(content_type).endswith(("/json", "+json"))


def _is_text(content_type: object) -> bool:
    media_type = _media_type(content_type)
    return media_type.startswith("text/") or media_type.endswith(("/xml", "+xml"))


def _row(fields: _Row, attributes: Attributes) -> _Row:
    """Add an event's attributes to the fields of its data, and return the fields.

    An extension is always text, as headers have no types and its column must suit every mode.
    """
    for name, value in attributes.items():
        if value is None:
            continue
        if name in _CORE_COLUMNS:
            fields[_CORE_COLUMNS[name]] = value
        elif name == "specversion" or (name == "datacontenttype" and _is_json(value)):
            continue
        elif isinstance(value, str):
            fields[f"ce_{name}"] = value
        else:
            fields[f"ce_{name}"] = _encoder.encode(value).decode()
    return fields


def add_attributes(decoded: Decoded, attributes: Attributes, declared: Declared) -> None:
    """Give an event's attributes to each row that has been read from its data."""
    # The content type describes the whole table, and none of its rows.
    line = _encoder.encode(_row({}, {**attributes, "datacontenttype": None})) + b"\n"
    parsed = JsonLines(MemorySource(b"", ""), declared).decode(line, decoded.fields, 0)
    if parsed.rejects:
        raise InputError(f"the CloudEvent's attributes do not fit: {parsed.rejects[0].reason}")
    decoded.fields = parsed.fields
    (row,) = parsed.tables
    row = row.select([name for name in tables.visible(row) if not row[name].null_count])
    for index, rows in enumerate(decoded.tables):
        repeated = row.take(tables.repeat(0, rows.num_rows))
        decoded.tables[index] = pa.table(tables.columns_of(rows) | tables.columns_of(repeated))
