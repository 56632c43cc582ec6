"""Searches whole chunks with Arrow's regular expressions, which are RE2's.

They look at each byte once and hold no GIL, so they are many times as fast as Python's. A pattern is
matched byte by byte, and cannot look ahead.
"""

import pyarrow.compute as pc

from headrace_engine.rows import lines


def occurs(pattern: str, data: lines.Text) -> bool:
    """Return whether a pattern matches anywhere in the data."""
    return bool(pc.match_substring_regex(lines.as_one_value(data), pattern)[0].as_py())


def line_starts(pattern: str, unless: str, data: memoryview) -> list[int]:
    """Return the offset of each line that matches one pattern, and not another."""
    if not data or not occurs(pattern, data):
        return []
    all_lines = lines.split(data)
    lengths = pc.binary_length(all_lines)
    starts = pc.subtract(pc.cumulative_sum(lengths), lengths)
    is_wanted = pc.and_not(
        pc.match_substring_regex(all_lines, pattern), pc.match_substring_regex(all_lines, unless)
    )
    found: list[int] = starts.filter(is_wanted).to_pylist()
    return found
