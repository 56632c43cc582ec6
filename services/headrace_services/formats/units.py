"""Tells a row of units or of types, right under a CSV header, from the first record."""

import re

from headrace_services.formats.cell_patterns import MISSING
from headrace_services.formats.cells import looks_like_data
from headrace_services.formats.grammar import Row

_SYMBOL = (
    r"(?:[kMGTmcdhnuµμp]?(?:m|g|s|A|V|W|Wh|VA|var|VAr|Ah|J|N|Nm|Pa|Hz|L|l|S|B|b|bar|mol|Ω|ohm|Ohm|T|Sv)"
    r"|[°º]\s?[CFK]?|[℃℉%‰$€£]|[CFKhdt1]|dB[Am]?|dBA|lx|mmHg|inHg|pH"
    r"|(?i:deg(?:rees?)?[ _.]?(?:[cfk]|north|east|true|celsius)?|celsius|fahrenheit|kelvin|percent|pct"
    r"|%\s?rh|rh|pp[mbt]|rpm|psi[ag]?|psu|ntu|atm|lux|rad|ft|in|mi|mph|kph|kt|kn|knots|lbs?|gal|[gl]pm"
    r"|cf[ms]|min|hr|(?:milli|kilo)?(?:sec(?:ond)?|minute|hour|day|volt|amp|watt|met(?:er|re)|gram)s?"
    r"|[km]?bps|bpm|bytes|counts?|pcs|usd|eur|gbp))"
    r"(?:\^?-?[1-3]|[²³]|⁻[¹²³])?"
)
_UNIT = re.compile(
    rf"{_SYMBOL}(?:[/·*. ]{_SYMBOL})*"
    r"|\[.*\]|\(.*\)"
    r"|(?i:utc|gmt|iso ?8601|(?:yy|yyyy|mm|dd|hh|ss)(?:[-/.: T]?(?:yy|mm|dd|hh|ss|f+|z))*"
    r"|unitless|dimensionless|avg|smp|tot|max|std)"
)
_BARE_SYMBOL = re.compile(_SYMBOL)
_TYPE = re.compile(
    r"(?i:string|str|text|int|integer|long|float|double|number|numeric|bool|boolean"
    r"|(?:u?int|float)(?:8|16|32|64)|date|time|datetime|timestamp)"
)
_LABEL = re.compile(r"#? ?(units?|types?|einheit(en)?|unités?):?", re.IGNORECASE)


def may_be_units(row: Row) -> bool:
    """Return whether a row has no number or time, and enough units, by its own cells."""
    if row.has_data or not row.filled:
        return False
    if _LABEL.fullmatch(row.cells[0]) or _is_dashes(row):
        return True
    units = _units(row)
    return bool(units) and sum(cell in units for cell in row.cells) * 3 >= len(_words(row))


def is_units(row: Row, record: Row) -> bool:
    """Return whether a row that `may_be_units` is one, given the first record below it.

    Its units must stand over numbers or times, and outnumber any other words that stand over text.
    """
    if _is_dashes(row):
        return record.has_data
    pairs = list(zip(row.cells, record.cells, strict=False))
    if _LABEL.fullmatch(row.cells[0]):
        pairs = pairs[1:]
    units = _units(row)
    other_words = set(_words(row)) - units
    # Text has no unit, so `A` or `m` over text is a value like any other word.
    other_words |= {
        cell for cell, value in pairs if _BARE_SYMBOL.fullmatch(cell) and _is_word(value)
    }
    over_data = sum(cell in units and looks_like_data(value) for cell, value in pairs)
    over_text = sum(cell in other_words and not looks_like_data(value) for cell, value in pairs)
    return over_data > over_text


def _is_word(cell: str) -> bool:
    return cell[:1].isalpha() and cell.lower() not in MISSING


def _words(row: Row) -> list[str]:
    return [cell for cell in row.cells if cell.lower() not in MISSING]


def _units(row: Row) -> set[str]:
    """Return the cells that are units. A type such as `date` counts only if no word is unknown."""
    words = set(_words(row))
    units = set(filter(_UNIT.fullmatch, words))
    return words if all(map(_TYPE.fullmatch, words - units)) else units


def _is_dashes(row: Row) -> bool:
    """Return whether a row only says that its columns have no unit."""
    return len(row.cells) > 1 and set(row.filled) == {"-"}
