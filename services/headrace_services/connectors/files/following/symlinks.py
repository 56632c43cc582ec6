"""Finds the files that a symbolic link has pointed to between two scans."""

import glob
import re
from pathlib import Path

from headrace_services.connectors.files.following import names

_NUMBER = re.compile("[0-9]+")


def targets_between(earlier: str, later: str) -> list[str] | None:
    """Return the paths, compressed or not, that are numbered or dated between two link targets.

    Returns None if the targets differ in more than their numbers, so that their order is unknown.
    """
    shape, first = _split(earlier)
    later_shape, last = _split(later)
    if shape != later_shape:
        return None
    found = []
    pattern = "[0-9]*".join(map(glob.escape, shape)) + "*"
    for path in glob.glob(pattern):  # noqa: PTH207  # The pattern is an absolute path.
        its_shape, numbers = _split(path)
        if its_shape == shape and first < numbers < last:
            found.append(path)
    return found


def _split(path: str) -> tuple[list[str], list[int]]:
    """Return the texts between a path's numbers, and the numbers."""
    plain = str(Path(path).with_name(names.parse(Path(path).name).plain))
    return _NUMBER.split(plain), [int(number) for number in _NUMBER.findall(plain)]
