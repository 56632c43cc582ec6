"""Chooses into how many parts a failed piece of a batch is split, as in adaptive group testing.

Halving finds a rare bad row in the fewest calls. Where bad rows are common, nearly every half fails
too, so it is cheaper to go straight to parts that are small enough to have a fair chance.
"""

PARTS_MAX = 64
"""A piece that would need more parts is halved, which bounds the cost of a wrong estimate."""
_EVIDENCE_ROWS = 16
"""How many rows must have failed before their share is taken to say anything of the rest."""
_PARTS_PER_BAD_ROW = 2
_COMMON_SHARE = 0.15
"""From this share of bad rows on, halving takes about a call for each row."""
_CHEAP_PARTS_MAX = 256
_FEW_ROWS = 4
"""Halving this few rows twice takes as many calls as sending each alone."""


class FailureRate:
    """The share of a batch's finished rows that have failed."""

    def __init__(self, was_high: bool = False) -> None:
        """`was_high` is `is_high` of the batch before."""
        self._was_high = was_high
        self._finished = 0
        self._failed = 0

    @property
    def is_high(self) -> bool:
        """Whether bad rows are common. Until enough rows have finished, the batch before decides."""
        if self._failed >= _EVIDENCE_ROWS:
            return self._failed >= self._finished * _COMMON_SHARE
        return self._was_high and self._finished * _COMMON_SHARE < _EVIDENCE_ROWS

    def record_success(self, row_count: int) -> None:
        self._finished += row_count

    def record_failed_row(self) -> None:
        self._finished += 1
        self._failed += 1

    def parts_for(self, row_count: int, are_rows_cheap: bool = False) -> int:
        """Return into how many parts to split a piece of so many rows, which has failed.

        `are_rows_cheap` says that many single rows can share a request (`single_rows.py`).
        """
        if are_rows_cheap and self.is_high and row_count <= _CHEAP_PARTS_MAX:
            return max(row_count, 2)
        if self._failed < _EVIDENCE_ROWS:
            return 2
        if row_count <= _FEW_ROWS:
            return max(row_count, 2)
        expected_bad = row_count * self._failed / self._finished
        parts = min(round(expected_bad * _PARTS_PER_BAD_ROW), row_count)
        return parts if 2 < parts <= PARTS_MAX else 2
