"""The errors in a document. Each says where the mistake is, what it is, and what to try."""

import difflib
from collections.abc import Iterable

from msgspec import Struct
from msgspec.structs import force_setattr

_CHARS_MAX = 800


class Problem(Struct, frozen=True, order=True):
    """One mistake in a document, with its line and a hint on how to correct it."""

    line: int
    message: str
    hint: str

    def __post_init__(self) -> None:
        """Shorten the message and the hint, which may quote text of any length from the document."""
        for name in "message", "hint":
            text = getattr(self, name)
            if len(text) > _CHARS_MAX:
                force_setattr(self, name, f"{text[: _CHARS_MAX // 2]}…{text[-_CHARS_MAX // 4 :]}")


class InvalidError(ValueError):
    """A piece of text is invalid. A caller that knows its line turns this into a `Problem`."""

    def __init__(self, message: str, hint: str = "") -> None:
        super().__init__(message)
        self.message = message
        self.hint = hint


class DocumentError(Exception):
    """A document cannot be compiled. This holds all of its problems, sorted by line."""

    def __init__(self, file: str, problems: Iterable[Problem]) -> None:
        self.file = file
        self.problems = sorted(set(problems))
        super().__init__(file, self.problems)

    def __str__(self) -> str:
        return "\n".join(
            f"{self.file}:{problem.line}: {problem.message}\n  hint: {problem.hint}"
            for problem in self.problems
        )


def suggest(name: str, known: Iterable[str], otherwise: str) -> str:
    """Return a did-you-mean hint if a known name is close to `name`, or else `otherwise`."""
    match = closest(name, known)
    return otherwise if match is None else f"did you mean {match!r}?"


def closest(name: str, known: Iterable[str]) -> str | None:
    """Return the known name that `name` is most likely a misspelling of, or None."""
    by_folded = {candidate.lower(): candidate for candidate in known}
    close = difflib.get_close_matches(name.lower(), by_folded, n=1, cutoff=0.65)
    return by_folded[close[0]] if close else None
