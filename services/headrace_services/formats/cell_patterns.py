"""Matches columns of CSV cells against regular expressions, and words the error for an ambiguous one."""

import pyarrow.compute as pc

from headrace_engine.rows.tables import Column
from headrace_services.formats.dialect import MINUS_SIGNS
from headrace_services.formats.records import InputError

MISSING = (
    "",
    "na",
    "n/a",
    "#n/a",
    "nan",
    "null",
    "none",
    "nil",
    "-",
    "--",
    "?",
    "\\n",
    *MINUS_SIGNS,
)
"""The texts that mean NULL in any column that is not text, in lower case."""
TOTAL = r"\s*(?i:(grand |sub)?totals?|sum|summe|gesamt):?\s*"
"""The label of a row of totals."""


def matches(texts: Column, pattern: str) -> Column:
    """Return a mask of the texts that match the pattern from end to end."""
    return pc.match_substring_regex(texts, f"^({pattern})$")


def count(mask: Column) -> int:
    """Return how many entries of a mask are true."""
    return int(pc.sum(mask).as_py() or 0)


def null_unless(texts: Column, pattern: str) -> Column:
    """Replace each text that does not match the pattern with NULL."""
    fits = matches(texts, pattern)
    return texts if pc.all(fits).as_py() else pc.if_else(fits, texts, None)


def ambiguity_error(name: str, cells: Column, doubt: str, choices: str) -> InputError:
    """Return the error for cells of a column that can be read in two ways."""
    return InputError(
        f"in the column {name!r}, {cells[0].as_py()} {doubt}, and no cell shows which; "
        f"give its <stream> {choices}, "
        f'or keep it as text with <field name="{name}" type="string"/>'
    )
