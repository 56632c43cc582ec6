"""The XML Schema types that a document can name, and the conversion of JSON values to them."""

import math
import re
from datetime import UTC, datetime
from decimal import Decimal, InvalidOperation
from typing import Any

import msgspec

from headrace_dscl import decimals, shapes, times
from headrace_dscl.errors import InvalidError, suggest
from headrace_dscl.markup import Tag
from headrace_dscl.shapes import Shape
from headrace_dscl.times.errors import UnreadableTimeError

NESTING_MAX = 100
VALUE_BYTES_MAX = 64 * 2**20
"""The size, as JSON, of the value of a variable, a signal or an exception."""
_PIECE_CHARS = 2**18
_FEW_ITEMS = 16
_INTEGER_MAX = shapes.INTEGER_MAX
_RANGES = {
    # Integers have 64 bits here, whatever XML Schema gives `int`, `short` and `byte`.
    **dict.fromkeys(
        ["int", "integer", "long", "short", "byte"], (shapes.INTEGER_MIN, _INTEGER_MAX)
    ),
    **dict.fromkeys(
        ["unsignedLong", "unsignedInt", "unsignedShort", "unsignedByte"], (0, _INTEGER_MAX)
    ),
    "nonNegativeInteger": (0, _INTEGER_MAX),
    "positiveInteger": (1, _INTEGER_MAX),
    "nonPositiveInteger": (shapes.INTEGER_MIN, 0),
    "negativeInteger": (shapes.INTEGER_MIN, -1),
}
_TEXTS = (
    "string normalizedString token language Name NCName NMTOKEN ID IDREF QName anyURI duration "
    "time gYear gYearMonth gMonth gMonthDay gDay hexBinary base64Binary"
)
TYPES: dict[str, Shape] = {
    **dict.fromkeys(_RANGES, shapes.INTEGER),
    **dict.fromkeys(["double", "float"], shapes.DOUBLE),
    **dict.fromkeys(_TEXTS.split(), shapes.TEXT),
    "decimal": shapes.DECIMAL,
    "boolean": shapes.BOOLEAN,
    "dateTime": shapes.TIME,
    "date": shapes.DATE,
    "json": shapes.JSON,
}
_BY_FOLDED = {name.lower(): name for name in TYPES}
_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}
_INTEGER = re.compile(r"[+-]?[0-9]{1,30}")


class Value(msgspec.Struct, frozen=True):
    """A JSON value and the name of its declared type, such as a variable's initial value."""

    type: str
    value: Any


def type_named(text: str) -> str:
    """Return a type's canonical name, given in any letter case and with any prefix (`xsd:int`)."""
    if name := _BY_FOLDED.get(text.strip().rpartition(":")[2].lower()):
        return name
    usual = "use int, double, decimal, string, boolean, dateTime, date or json"
    raise InvalidError(f"no type is named {text!r}", suggest(text, TYPES, usual))


def conform(value: Any, type_name: str) -> Any:
    """Convert a JSON value to a type, parsing text if needed. Raise `InvalidError` rather than
    round.
    """
    kind = TYPES[type_name].kind
    if value is None or kind == "json" or (kind == "text" and isinstance(value, str)):
        return storable(value)
    try:
        match kind, value:
            case "integer", int() | float() | Decimal() | str() if type(value) is not bool:
                whole = value if isinstance(value, Decimal) else _number(value)
                low, high = _RANGES[type_name]
                if whole == int(whole) and low <= whole <= high:
                    return int(whole)
            case "decimal", int() | float() | Decimal() | str() if type(value) is not bool:
                return _decimal(value)
            case "double", Decimal():
                return float(value)
            case "double", int() | float() | str() if type(value) is not bool:
                number = _number(value)
                if float(number) == number:
                    return float(number)
            case "boolean", float() | Decimal() if value in (0, 1):
                return bool(value)
            case "boolean", bool() | int() | str():
                return _BOOLEANS[str(value).strip().lower()]
            case "text", Decimal():
                return format(value, "f")
            case "text", float() if value.is_integer() and abs(value) <= shapes.EXACT_IN_DOUBLE:
                return str(int(value))
            case "text", bool() | int() | float():
                return msgspec.json.encode(value).decode()
            case "time", _:
                return format_time(times.as_datetime(times.read_time(value)))
            case "date", _:
                return times.as_datetime(times.read_clock(value)).date().isoformat()
    except UnreadableTimeError as error:
        cause = str(error).partition("; ")[0]
        hint = "write it like 2026-03-01T08:10:00+01:00"
        raise InvalidError(f"{show(value)} is not of type {type_name}: {cause}", hint) from None
    except ValueError, KeyError, OverflowError, InvalidOperation:
        pass
    raise InvalidError(f"{show(value)} is not of type {type_name}", "change the value or the type")


def conform_and_measure(value: Any, type_name: str, *, may_repeat: bool) -> tuple[Any, int]:
    """Like `conform`, but return also the size that `storable_size` gives."""
    kind = TYPES[type_name].kind
    if kind == "json" or (kind == "text" and isinstance(value, str)):
        return value, storable_size(value, may_repeat=may_repeat)
    return conform(value, type_name), 0


def storable(value: Any) -> Any:
    """Return the value, or raise `InvalidError` if it is not JSON, too large or too deep."""
    storable_size(value)
    return value


def storable_size(value: Any, *, may_repeat: bool = False) -> int:
    """Like `storable`, but return the value's size as JSON, or 0 for a number or the like.

    Set `may_repeat` if it may hold a large value many times, so that its JSON might fill the memory.
    """
    if type(value) in (int, float, bool, type(None)):
        return 0
    try:
        size_bytes = json_size(value, VALUE_BYTES_MAX) if type(value) is str or may_repeat else 0
        is_settled = type(value) is str or size_bytes > VALUE_BYTES_MAX
        text = b"" if is_settled else msgspec.json.encode(value)
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidError(
            f"it is not a JSON value ({error})", "pass numbers, text, lists and objects"
        ) from None
    size_bytes = size_bytes or len(text)
    if size_bytes > VALUE_BYTES_MAX:
        raise _too_large()
    if text.count(b"[") + text.count(b"{") > NESTING_MAX:  # With fewer, it cannot be too deep.
        _check_nesting(value)
    return size_bytes


def json_size(value: Any, enough_bytes: float = math.inf) -> int:
    """Return the size of a value as JSON, or any size above `enough_bytes` if it has more.

    It encodes a piece at a time, which is quicker for a long text and needs little memory.
    """
    if type(value) is str and len(value) > _PIECE_CHARS:
        if len(value) > enough_bytes:
            return len(value)
        starts = range(0, len(value), _PIECE_CHARS)
        return 2 + sum(json_size(value[start : start + _PIECE_CHARS]) - 2 for start in starts)
    if type(value) not in (list, dict) or not value:
        return len(msgspec.json.encode(value))
    items = value if type(value) is list else [*value.values(), *value]
    size_bytes = 1 + len(items)
    start = 0
    count = 1
    while start < len(items) and size_bytes <= enough_bytes:
        piece = items[start : start + count]
        # A single item may be large, or hold one large value many times.
        piece_bytes = json_size(piece[0], enough_bytes) if count == 1 else _items_size(piece)
        size_bytes += piece_bytes
        start += count
        is_short = start >= _FEW_ITEMS and piece_bytes < _PIECE_CHARS
        count = count * 2 if is_short else max(count // 2, 1)
    return size_bytes


def _items_size(items: list[Any]) -> int:
    return len(msgspec.json.encode(items)) - len("[]") - (len(items) - 1)


def _check_nesting(value: Any) -> None:
    level = {id(value): value}
    for _ in range(NESTING_MAX):
        # A value such as `[a, a]` holds one object many times, and that is visited once.
        level = {
            id(inner): inner
            for outer in level.values()
            for inner in (outer.values() if type(outer) is dict else outer)
            if type(inner) in (list, dict)
        }
        if not level:
            return
    raise InvalidError(f"it is nested more than {NESTING_MAX} deep", "flatten it")


def _too_large() -> InvalidError:
    return InvalidError(
        f"it is over the limit of {VALUE_BYTES_MAX // 2**20} MiB for a value, as JSON",
        "keep large data in a stream or a file, and only its name in the value",
    )


def from_text(text: str, type_name: str) -> Any:
    """Parse text as a value of a type. For the type `json`, the text must be JSON."""
    if type_name != "json":
        return conform(text, type_name)
    try:
        return storable(msgspec.json.decode(text))
    except (msgspec.DecodeError, RecursionError) as error:
        raise InvalidError(
            f"{show(text)} is not JSON: {error}", "put text in double quotes"
        ) from None


def from_setting(text: str, type_name: str) -> Any:
    """Parse a value that a user has typed for a variable.

    For the type `json`, text that is not JSON is kept as text, unless it starts like a list or an
    object.
    """
    try:
        return from_text(text, type_name)
    except InvalidError:
        if type_name != "json" or text.lstrip().startswith(("[", "{")):
            raise
        return text


def read_value(tag: Tag, inherited: str | None = None) -> Value:
    """Read a `<value>`: text of some type, or nested elements that spell an array or an object.

    `inherited` is the item type of the enclosing array, if that declares one.
    """
    attributes = {name.lower(): text for name, text in tag.attributes}
    for name in attributes:
        if name not in ("type", "name", "arraytype"):
            raise InvalidError(f"<{tag.name}> has no attribute {name!r}", "did you mean 'type'?")
    written = attributes.get("arraytype") or attributes.get("type") or inherited
    item_type, bracket, _ = (written or "").partition("[")
    container = item_type.rpartition(":")[2].lower()
    array = bool(bracket) or container == "array"
    if not tag.children and not array:
        if written is None:
            return Value("json", tag.text.strip() or None)
        name = type_named(written)
        blank = not tag.text.strip() and TYPES[name] != shapes.TEXT
        return Value(name, None if blank else from_text(tag.text, name))
    if tag.text.strip():
        raise InvalidError(f"<{tag.name}> has text among its items", "put each in an <item>")
    inner = [read_value(child, item_type if bracket else None).value for child in tag.children]
    names = [dict(child.attributes).get("name", child.name) for child in tag.children]
    has_items = len(set(names)) == 1 and (len(names) > 1 or names[0].lower() in ("item", "value"))
    if array or has_items:
        return Value("json", inner)
    if len(set(names)) < len(names):
        raise InvalidError(f"<{tag.name}> repeats a field", "wrap the repeats in one element")
    return Value("json", dict(zip(names, inner, strict=True)))


def format_time(moment: datetime | float) -> str:
    """Write a time as RFC 3339 in UTC. A time without a zone is UTC, and a number is epoch seconds."""
    if not isinstance(moment, datetime):
        moment = datetime.fromtimestamp(moment, UTC)
    elif moment.tzinfo:
        moment = moment.astimezone(UTC)
    text = moment.replace(tzinfo=None).isoformat(timespec="microseconds")
    return text.rstrip("0").rstrip(".") + "Z"


def show(value: Any, width: int = 80) -> str:
    """Return a value as JSON for a message, cut to `width` characters."""
    text = decimals.encode(value).decode()
    return text if len(text) <= width else text[: width - 1] + "…"


def _decimal(value: float | Decimal | str) -> Decimal:
    """Convert a number or its text to a decimal. Raise `InvalidError` if it has too many digits."""
    if isinstance(value, str):
        _number(value)
    exact = decimals.of(Decimal(value) if isinstance(value, str) else value)
    if exact is None:
        limits = f"{decimals.WHOLE_DIGITS} digits before the point and {decimals.PLACES} after it"
        raise InvalidError(f"{show(value)} is not of type decimal", f"it may have {limits}")
    return exact


def _number(value: float | str) -> float:
    """Parse text as a finite number, exactly if it is an integer. Raise `ValueError` otherwise."""
    if not isinstance(value, str):
        return value
    number = int(value) if _INTEGER.fullmatch(value.strip()) else float(value)
    if "_" in value or not math.isfinite(number):
        raise ValueError(value)
    return number
