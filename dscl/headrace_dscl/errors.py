"""What is wrong with a document: where, what, and what to try."""

import difflib
from collections.abc import Iterable

from msgspec import Struct
from msgspec.structs import force_setattr

_CHARS_MAX = 800


class Problem(Struct, frozen=True, order=True):
    line: int
    message: str
    hint: str

    def __post_init__(self) -> None:
        """They quote the document, whose words may be of any length."""
        for name in "message", "hint":
            if len(text := getattr(self, name)) > _CHARS_MAX:
                force_setattr(self, name, f"{text[: _CHARS_MAX // 2]}…{text[-_CHARS_MAX // 4 :]}")


class InvalidError(ValueError):
    """One piece of text is wrong. Whoever knows its line makes a `Problem` of it."""

    def __init__(self, message: str, hint: str = "") -> None:
        super().__init__(message)
        self.message, self.hint = message, hint


class DocumentError(Exception):
    """Every problem of one document, in order of line."""

    def __init__(self, file: str, problems: Iterable[Problem]) -> None:
        self.file, self.problems = file, sorted(set(problems))
        super().__init__(file, self.problems)

    def __str__(self) -> str:
        return "\n".join(
            f"{self.file}:{problem.line}: {problem.message}\n  hint: {problem.hint}"
            for problem in self.problems
        )


def suggest(name: str, known: Iterable[str], otherwise: str) -> str:
    """A did-you-mean hint if one of `known` is close to `name`."""
    by_folded = {candidate.lower(): candidate for candidate in known}
    close = difflib.get_close_matches(name.lower(), by_folded, n=1, cutoff=0.65)
    return f"did you mean {by_folded[close[0]]!r}?" if close else otherwise
