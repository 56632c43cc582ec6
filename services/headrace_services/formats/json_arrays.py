"""Cuts a JSON array into its records, which are then read as the lines of JSON Lines are.

Only the array itself must be well formed. What a record may hold is for `json_parsing` to say.
"""

import re

import msgspec

from headrace_engine.rows import json_nesting, json_parsing

_STRING = rb'"(?:[^"\\\n]++|\\.)*+"'
_TO_BRACKET = re.compile(rb'(?:[^"\[\]{}]++|%b)*+([\[\]{}])' % _STRING)
_TO_BRACKET_OR_COMMA = re.compile(rb'(?:[^"\[\]{},]++|%b)*+([\[\]{},])' % _STRING)
_SPACE = b" \t\r\n"


def records_in(content: bytes | bytearray) -> list[bytes] | list[msgspec.Raw]:
    """Return the items of an array, or else the one value. Raises `ValueError`."""
    text = bytes(content).strip(_SPACE)
    is_array = text.startswith(b"[")
    try:
        if is_array:
            return msgspec.json.decode(text, type=list[msgspec.Raw])
        return [msgspec.json.decode(text, type=msgspec.Raw)]
    except (ValueError, RecursionError) as error:
        items = _items_by_brackets(text) if is_array else None
        if items is not None:
            return items
        if json_nesting.is_too_deep(text):
            return [text]  # It becomes a dead letter.
        if is_array:
            raise ValueError(str(error)) from None
        json_parsing.parse_value(text)
        return [text]


def _items_by_brackets(text: bytes) -> list[bytes] | None:
    """Split an array that is not JSON proper. Return None if its brackets or quotes do not pair."""
    items = []
    start = position = depth = 1
    while depth:
        found = (_TO_BRACKET_OR_COMMA if depth == 1 else _TO_BRACKET).match(text, position)
        if not found:
            return None
        position = found.end()
        if found[1] in b"[{":
            depth += 1
        elif found[1] in b"]}":
            depth -= 1
        if found[1] == b"," or not depth:
            items.append(text[start : position - 1].strip(_SPACE))
            start = position
    if not items[-1]:
        items.pop()  # After a trailing comma.
    is_whole = text[position - 1 :] == b"]"
    return items if is_whole and all(items) else None
