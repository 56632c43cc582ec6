"""Parses the names that log rotation gives to files."""

import re
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

_READABLE = (".gz", ".bz2", ".xz", ".zst", ".zstd", ".lz4")
_UNREADABLE = (".zip", ".Z", ".br", ".lzo", ".lz", ".lzma", ".7z", ".gpg")
_FORMATS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
_STAMP = r"(?:\.(?P<number>[0-9]{1,5})|[-_.](?:[0-9]{4}|[0-9]{2}-[0-9]{2})[-_.:T0-9]*[0-9])"
_EXTENSION = r"\.[A-Za-z][A-Za-z0-9]*"
_STAMP_LAST = re.compile(rf"(?P<log>.+?){_STAMP}")
_STAMP_AFTER_EXTENSION = re.compile(rf"(?P<log>.+{_EXTENSION}){_STAMP}{_EXTENSION}")
_STAMP_INSIDE = re.compile(rf"(?P<stem>.+?){_STAMP}(?P<extension>{_EXTENSION})")
_SET_ASIDE = re.compile(r"(?P<log>.+)(?:\.tmp|\.bak|\.old|~)")


class RotationName(NamedTuple):
    """A file name, interpreted as the name of a rotation."""

    plain: str
    """The name without a compressor's suffix."""
    log: str
    """The name of the log that the file would be a rotation of."""
    is_stamped: bool = False
    """Whether the name has a rotation's number or date."""
    number: int | None = None
    is_ambiguous: bool = False
    """Whether the file may be no rotation at all, like `app.1.log` or `sales-20260301.csv`."""


@lru_cache(2**16)
def parse(name: str) -> RotationName:
    plain = name
    if name.endswith(_READABLE + _UNREADABLE):
        plain = name.rpartition(".")[0]
    if match := _STAMP_LAST.fullmatch(plain):
        log = match["log"]
        return RotationName(plain, log, True, _number(match), is_ambiguous="." not in log)
    if match := _STAMP_AFTER_EXTENSION.fullmatch(plain):
        return RotationName(plain, match["log"], True, _number(match), is_ambiguous=True)
    if match := _STAMP_INSIDE.fullmatch(plain):
        log = match["stem"] + match["extension"]
        return RotationName(plain, log, True, _number(match), is_ambiguous=True)
    if match := _SET_ASIDE.fullmatch(plain):
        return RotationName(plain, match["log"], is_ambiguous=True)
    return RotationName(plain, plain, is_ambiguous=True)


def _number(match: re.Match[str]) -> int | None:
    return int(match["number"]) if match["number"] else None


def format_suffix(name: str) -> str:
    """Return the suffix that shows a file's format, such as `.csv` for `app.csv.2.gz`."""
    parsed = parse(name)
    suffixes = (Path(text.lower()).suffix for text in (parsed.plain, parsed.log))
    return next((suffix for suffix in suffixes if suffix in _FORMATS), "")


def is_unreadable_archive(name: str) -> bool:
    return name.endswith(_UNREADABLE)
