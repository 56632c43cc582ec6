"""Tells a row of units or of types, right under a CSV header, from the first record."""

import re

from headrace_services.formats.cells import MISSING, looks_like_data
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
    r"|(?i:utc|gmt|iso ?8601|ts|rn|(?:yy|yyyy|mm|dd|hh|ss)(?:[-/.: T]?(?:yy|mm|dd|hh|ss|f+|z))*"
    r"|unitless|dimensionless|avg|smp|tot|max|std"
    r"|string|str|text|int|integer|long|float|double|number|numeric|bool|boolean"
    r"|(?:u?int|float)(?:8|16|32|64)|date|time|datetime|timestamp)"
)
_LABEL = re.compile(r"#? ?(units?|types?|einheit(en)?|unités?):?", re.IGNORECASE)


def may_be_units(row: Row) -> bool:
    """Return whether a row has no number or time, and mostly units, by its own cells."""
    if row.has_data or not row.filled:
        return False
    words = [cell for cell in row.cells if cell.lower() not in MISSING]
    units = sum(bool(_UNIT.fullmatch(word)) for word in words)
    return bool(_LABEL.fullmatch(row.cells[0])) or (units > 0 and units * 2 >= len(words))


def is_units(row: Row, record: Row) -> bool:
    """Return whether a row that `may_be_units` is one, given the first record below it.

    Its units must stand over numbers or times, and it must have no other word over text.
    """
    pairs = list(zip(row.cells, record.cells, strict=False))
    if _LABEL.fullmatch(row.cells[0]):
        pairs = pairs[1:]
    over_data = [cell for cell, value in pairs if looks_like_data(value)]
    over_text = [cell for cell, value in pairs if value and not looks_like_data(value)]
    words = [
        cell for cell in over_text if cell.lower() not in MISSING and not _UNIT.fullmatch(cell)
    ]
    units = sum(bool(_UNIT.fullmatch(cell)) for cell in over_data)
    # A word may label a column of text, or of times that are written in an unusual way.
    return units > 0 and units >= 2 * len(words)
