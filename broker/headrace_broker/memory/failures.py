"""Recognises a failed allocation, which each native library reports in its own way."""

import re

_WORDS = re.compile(
    "out of memory|not enough memory|insufficient memory|cannot allocate memory|MemoryError"
    "|bad_alloc|allocation (error|fail)|ERROR_allocation_failed|failed to allocate"
    "|alloc of size|start new thread|failed to map segment",
    re.IGNORECASE,
)
_QUOTED = re.compile(r"""(?<!\w)['"].*['"]|\n\nLINE .*""", re.DOTALL)
"""The part of a message that may repeat a user's query or data, such as a line of a log."""


def is_lack_of_memory(error: BaseException | None) -> bool:
    """Return whether an error, or one that it was raised in place of, is a failed allocation.

    This matches on the text, as Arrow passes on the errors of codecs and of DuckDB as `OSError`.
    """
    while error is not None:
        if isinstance(error, MemoryError) or _WORDS.search(_QUOTED.sub("", str(error))):
            return True
        error = error.__context__
    return False
