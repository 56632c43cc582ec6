"""Text to and from a terminal."""

from collections.abc import Callable, Sequence


class Typed(str):
    """A variable's value as it was typed, to be read by the variable's type."""


def printable(text: str) -> str:
    """Text from services and rows cannot move the cursor or colour the terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def aligned(rows: Sequence[Sequence[str]], pad: Callable[[str, int], str]) -> list[list[str]]:
    """Cells as wide as their columns. The first column is always flush left."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [[first.ljust(widths[0]), *map(pad, rest, widths[1:])] for first, *rest in rows]
