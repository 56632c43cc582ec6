"""Converts JSON values to and from zeep's.

Left to itself, zeep sends the text "False" as true, and reads a number such as "N/A" as null.
"""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from decimal import Decimal, InvalidOperation
from typing import Any

import msgspec
from lxml import etree
from zeep import xsd
from zeep.helpers import serialize_object
from zeep.wsdl.attachments import MessagePack

from headrace_dscl.values import conform, show

_reading = threading.local()


def for_zeep(value: Any, kind: Any) -> Any:
    """Convert a JSON value to the schema type `kind`. Raises `ValueError` if it does not fit."""
    if isinstance(value, list):
        return [for_zeep(item, kind) for item in value]
    if isinstance(value, dict):
        parts = dict([*getattr(kind, "elements", ()), *getattr(kind, "attributes", ())])
        return {k: for_zeep(v, getattr(parts.get(k), "type", None)) for k, v in value.items()}
    if value is None or not isinstance(kind, xsd.Boolean | xsd.Decimal | xsd.Float | xsd.Double):
        return value
    if isinstance(kind, xsd.Boolean):
        return conform(value, "boolean")
    try:
        number = Decimal(str(value))
    except InvalidOperation:
        raise ValueError(f"{show(value)} is not a number") from None
    if not isinstance(kind, xsd.Decimal):
        return float(number)
    if not (number.is_finite() and abs(number.adjusted()) < 400):
        raise ValueError(f"{show(value)} is not a decimal number")
    if isinstance(kind, xsd.Integer) and number != int(number):
        raise ValueError(f"{show(value)} is not a whole number")
    return int(number) if isinstance(kind, xsd.Integer) else format(number, "f")


def _raise_again(record: logging.LogRecord) -> bool:
    if getattr(_reading, "strictly", False) and record.exc_info and record.exc_info[1]:
        raise ValueError(record.exc_info[1])
    return True


logging.getLogger("zeep.xsd.types.simple").addFilter(_raise_again)


@contextmanager
def strictly() -> Iterator[None]:
    """Raise on a value that zeep cannot read. It has no setting for that, and only logs one."""
    _reading.strictly = True
    try:
        yield
    finally:
        _reading.strictly = False


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _plain(inner) for name, inner in value.items()}
    if etree.iselement(value):
        return etree.tostring(value, encoding="unicode")
    if isinstance(value, Decimal):
        return float(value) if Decimal(repr(float(value))) == value else format(value, "f")
    if isinstance(value, str | bytes) or not hasattr(value, "__iter__"):
        return value
    return [_plain(serialize_object(inner, dict)) for inner in value]


def from_zeep(result: Any) -> Any:
    """Convert zeep's result to a JSON value. A decimal that a double would round becomes text."""
    value = serialize_object(result.root if isinstance(result, MessagePack) else result, dict)
    return msgspec.json.decode(msgspec.json.encode(_plain(value), enc_hook=str))
