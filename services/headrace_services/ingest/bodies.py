"""Turns request bodies and brokers' messages into JSON Lines, for the stream writer to decode.

The result has exactly one record on each line and no blank line. The writer can therefore decode
several bodies as one, and still tell by counting lines which body a rejected record came from.
"""

from collections.abc import Sequence
from contextlib import suppress

import msgspec

from headrace_engine.rows import json_nesting
from headrace_engine.rows.lines import Mask, Octets, positions
from headrace_services.formats import cloudevents, json_arrays
from headrace_services.formats.jsonlines import BOM, json_as_lines
from headrace_services.formats.records import blocks_of_lines, line_breaks

LINES = "application/x-ndjson"
JSON = "application/json"
CSV = "text/csv"
ARROW_TYPES = ("application/vnd.apache.arrow.stream", "application/vnd.apache.arrow.file")
TABLE_TYPES = (LINES, "application/jsonl", CSV, *ARROW_TYPES)
"""The media types that hold many records, even as the data of one CloudEvent."""
_CLOUD_EVENT_TYPES = (cloudevents.STRUCTURED, cloudevents.BATCHED)
MEDIA_TYPES = (*TABLE_TYPES, JSON, *_CLOUD_EVENT_TYPES)
"""The media types that can be published."""
_BLOCK_BYTES = 2**17
"""Splitting holds the GIL, and makes an object of each line."""


def body_as_lines(body: bytes, media_type: str) -> bytes:
    """Return a body of any media type but CSV and Arrow as JSON Lines. Raises `InputError`."""
    body = body.removeprefix(BOM)
    if media_type in _CLOUD_EVENT_TYPES:
        return cloudevents.structured_lines(body)
    if media_type == JSON:
        return b"".join(json_as_lines([body]))
    if body[:1].isspace() or _may_have_blank_line(body):
        body = b"".join(map(_without_blank_lines, blocks_of_lines(body, _BLOCK_BYTES)))
    if body and not body.endswith(b"\n"):
        body += b"\n"
    return body


def _without_blank_lines(text: bytes) -> bytes:
    return b"".join([line + b"\n" for line in text.split(b"\n") if line.strip()])


def _may_have_blank_line(body: bytes) -> bool:
    """Return whether white space follows any line break."""

    def test(block: Octets) -> Mask:
        return (block[:-1] == ord("\n")) & (block[1:] <= ord(" "))

    has_several_lines = body.find(b"\n", 0, -1) >= 0
    return has_several_lines and len(positions(body, test, overlap=1)) > 0


def messages_as_lines(payloads: Sequence[bytes], topics: Sequence[str], takes_text: bool) -> bytes:
    """Return a broker's messages as JSON Lines.

    A message is an object, an array of objects, JSON Lines, or a bare value, which becomes the field
    `value`. With `takes_text`, text that is not JSON counts as a bare value too. `topics` is empty,
    or has each message's topic, which becomes the field `_topic`.
    """
    count = len(payloads)
    # The usual case, in which each message is an object on one line, needs no loop in Python.
    if not topics and min(payloads, default=b"")[:1] == max(payloads, default=b"")[:1] == b"{":
        joined = b"\n".join([*payloads, b""])
        if line_breaks(joined) == count:
            return joined
    lines = []
    for payload, topic in zip(payloads, topics or [""] * count, strict=True):
        for record in _message_records(payload, takes_text):
            lines.append(_with_topic(record, topic) if topic else record)
    return b"".join(line + b"\n" for line in lines)


def _with_topic(record: bytes, topic: str) -> bytes:
    """Add the field `_topic` to a record. A line that is not an object is left to be rejected."""
    if not (record.startswith(b"{") and record.endswith(b"}")):
        return record
    comma = b"," if record[1:-1].strip() else b""
    return b'{"_topic":%b%b%b' % (msgspec.json.encode(topic), comma, record[1:])


def _message_records(payload: bytes, takes_text: bool) -> list[bytes]:
    """Return the records of one message, each without a line break."""
    payload = payload.strip()
    if payload.startswith(b"{") and b"\n" not in payload:
        return [payload]
    values: Sequence[bytes | msgspec.Raw]
    try:
        if payload.startswith(b"[") and json_nesting.is_too_deep(payload):
            values = json_arrays.records_in(payload)
        elif payload.startswith(b"["):
            values = msgspec.json.decode(payload, type=list[msgspec.Raw])
        else:
            values = [msgspec.json.decode(payload, type=msgspec.Raw)]
    except ValueError, RecursionError:
        if takes_text and payload and not payload.startswith(b"{"):
            with suppress(UnicodeError):
                return [msgspec.json.encode({"value": payload.decode()})]
        # The message is JSON Lines, or else text that will become dead letters.
        return [line.strip() for line in payload.split(b"\n") if line.strip()]
    items = (bytes(value).replace(b"\n", b" ") for value in values)
    return [item if item.startswith(b"{") else b'{"value":%b}' % item for item in items]
