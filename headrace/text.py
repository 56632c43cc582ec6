"""Text to and from a terminal."""

from collections.abc import Callable, Sequence


class UnparsedValue(str):
    """A variable's value as a user typed it, which has yet to be parsed as the variable's type."""


def printable(text: str) -> str:
    """Escape control characters, so that text from services and rows cannot drive the terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def aligned(rows: Sequence[Sequence[str]], pad: Callable[[str, int], str]) -> list[list[str]]:
    """Pad each cell to its column's width with `pad`. The first column is always flush left."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        [first.ljust(widths[0]), *map(pad, rest, widths[1:], strict=False)] for first, *rest in rows
    ]
