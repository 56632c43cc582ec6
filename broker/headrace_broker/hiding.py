"""Keeps libraries from importing an optional package that this process has no use for.

Arrow imports pandas for its first array, if that is installed, which takes a third of a process's
start. It never looks again, so pandas must be hidden for good or not at all.
"""

import sys
from collections.abc import Callable
from typing import Self


class Hidden:
    """An import hook that makes a package look absent, unless `is_needed()` when it is imported."""

    def __init__(self, package: str, is_needed: Callable[[], bool] = bool) -> None:
        self._package = package
        self._is_needed = is_needed

    def find_spec(self, name: str, *_: object) -> None:
        if name == self._package and not self._is_needed():
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)

    def install(self) -> None:
        sys.meta_path.insert(0, self)

    def __enter__(self) -> Self:
        self.install()
        return self

    def __exit__(self, *_: object) -> None:
        sys.meta_path.remove(self)
