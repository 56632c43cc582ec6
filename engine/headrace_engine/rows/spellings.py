"""Finds the columns that a name reads, given that letter case is ignored where it can be."""

from collections.abc import Collection


def spellings_of(name: str, columns: Collection[str]) -> list[str]:
    """Return the column of exactly that name, or else those that differ only in letter case.

    Each row takes the first of them that is not NULL.
    """
    if name in columns:
        return [name]
    lowered = name.lower()
    return sorted(column for column in columns if column.lower() == lowered)
