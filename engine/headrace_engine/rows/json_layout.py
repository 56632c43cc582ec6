"""Finds the values in lines of JSON that have the same keys in the same order.

Most programs write their events so. The text between one value and the next, a *gap*, is then the same
in every line, and a few passes over the bytes find all the values, as in the structural index of
Mison (Li et al., 2017). That takes under half the time of Arrow's parser.

What lies between the gaps is not checked here. If each such part is a JSON value, then the line is
JSON, and has those values. They may be of any kind, and may differ in kind from line to line.
"""

import json
from collections.abc import Iterator, Mapping
from itertools import repeat
from typing import Any

import numpy as np

from headrace_engine.rows import lines
from headrace_engine.rows.lines import Mask, Octets, Positions, Spans
from headrace_engine.rows.schema import Column

type Values = dict[str, Spans | Values]
"""By key: where its value is in each line, or the same for the members of an object."""

_COLON = ord(":")
_QUOTE = ord('"')
_MARK = "\0"
"""Marks where each value starts in a record's skeleton. In a key, it would be escaped."""


class Layout:
    """The gaps of one record, with which to find the values of the lines that are like it."""

    def __init__(self, record: Mapping[str, Any], line: bytes) -> None:
        """`line` is the record's text. It shows where its writer puts white space."""
        self._record = record
        space = " " if line.startswith(b'": ', line.find(b'":')) else ""
        skeleton = json.dumps(
            _by_key(record, repeat(None)),
            separators=("," + space, ":" + space + _MARK),
            ensure_ascii=False,
        )
        skeleton += "\r\n" if line.endswith(b"\r\n") else "\n"
        self._gaps = [gap.replace(_MARK, "").encode() for gap in skeleton.split(_MARK + "null")]
        self._key_ends = [_key_ends(gap) for gap in self._gaps]
        """For each gap: where in it a key ends."""

    def find_values(self, texts: Column) -> tuple[Mask, Values]:
        """Return which lines have this layout, and where the values of those lines are."""
        text = lines.joined(texts)
        bounds = lines.bounds(texts)
        fits, key_ends = self._key_ends_by_line(text, bounds)
        starts = self._gap_starts(key_ends, bounds[1:][fits])
        has_gaps = self._has_gaps(text, starts, bounds[:-1][fits])
        if not has_gaps.all():
            fits[fits] = has_gaps
            starts = [positions[has_gaps] for positions in starts]
        spans = (
            Spans(text, starts[number] + len(gap), starts[number + 1])
            for number, gap in enumerate(self._gaps[:-1])
        )
        return fits, _by_key(self._record, spans)

    def _key_ends_by_line(self, text: memoryview, bounds: Positions) -> tuple[Mask, Positions]:
        """Return which lines have the right number of keys, and a row of positions for each."""
        found = _key_ends(text)
        expected = sum(map(len, self._key_ends))
        if len(found) == expected * (len(bounds) - 1):
            by_line = found.reshape(-1, expected)
            fits = (by_line[:, 0] >= bounds[:-1]) & (by_line[:, -1] < bounds[1:])
            if fits.all():
                return fits, by_line
        counts = np.diff(found.searchsorted(bounds))
        fits = counts == expected
        return fits, found[fits.repeat(counts)].reshape(-1, expected)

    def _gap_starts(self, key_ends: Positions, line_stops: Positions) -> list[Positions]:
        """Return for each gap where it must start in each line."""
        starts = []
        number = 0
        for in_gap in self._key_ends[:-1]:
            starts.append(key_ends[:, number] - in_gap[0])
            number += len(in_gap)
        return [*starts, line_stops - len(self._gaps[-1])]

    def _has_gaps(self, text: memoryview, starts: list[Positions], line_starts: Positions) -> Mask:
        """Return for each line whether all the gaps stand in it, with something between them."""
        has_gaps: Mask = starts[0] == line_starts
        for number, gap in enumerate(self._gaps[:-1]):
            has_gaps &= starts[number] + len(gap) < starts[number + 1]
        if not has_gaps.all():
            starts = [positions * has_gaps for positions in starts]  # Some may be past the end.
        for gap, positions in zip(self._gaps, starts, strict=True):
            has_gaps &= _stands_at(text, gap, positions)
        return has_gaps


def _by_key(record: Mapping[str, Any], leaves: Iterator[Any]) -> dict[str, Any]:
    """Return a record with `leaves` in place of all its values that are not objects with keys."""
    return {
        key: _by_key(value, leaves) if value and type(value) is dict else next(leaves)
        for key, value in record.items()
    }


def _key_ends(text: lines.Text) -> Positions:
    """Return where a key may end: at a quote or white space that a colon follows."""

    def test(block: Octets) -> Mask:
        is_end = block[:-1] <= _QUOTE  # Only "!" and control characters also sort so low.
        is_end &= block[1:] == _COLON
        return is_end

    return lines.positions(text, test, overlap=1)


def _stands_at(text: memoryview, gap: bytes, starts: Positions) -> Mask | bool:
    """Return for each position whether the text has the gap there, or True if it has at all."""
    if len(gap) > len(text):
        return False
    windows = np.ndarray(len(text) - len(gap) + 1, f"V{len(gap)}", text, strides=(1,))
    found = windows[starts]
    if found.tobytes() == gap * len(starts):  # This is far quicker than a mask.
        return True
    is_equal: Mask = found == np.void(gap)
    return is_equal
