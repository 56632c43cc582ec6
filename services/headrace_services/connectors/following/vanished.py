"""Keeps the marks of files that are gone, in case they were only out of sight."""

import os
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from headrace_services.connectors.following.listing import regular_files
from headrace_services.connectors.following.marks import File, Mark, opened
from headrace_services.formats.records import InputError

KEPT_S = 7 * 86_400.0
KEPT_MAX = 10_000
KEPT_AT_LEAST_S = 3600.0
"""A share that is unmounted takes all of its files with it, however many they are."""


class VanishedFiles:
    """Tells a file that is back, as on a share that is mounted again, from a new one like it."""

    def __init__(self, marks: dict[str, Mark]) -> None:
        self._marks: dict[str, Mark] = {}
        """The oldest first."""
        self._keys_by_path: dict[str, set[str]] = defaultdict(set)
        self.changes: dict[str, Mark | None] = {}
        """What is yet to be stored. None drops a mark."""
        for key in sorted(marks, key=lambda key: marks[key].vanished_ns):
            self._keep(key, marks[key])

    def add(self, file: File) -> None:
        """Note a file that no scan can find. Its handle must not have been closed yet."""
        is_deleted = file.handle is not None and not os.fstat(file.handle).st_nlink
        if is_deleted or not file.mark.size:
            return
        mark = replace(
            file.mark,
            is_unlisted=False,
            vanished_ns=time.time_ns(),
            vanished_from=_folder_identity(file.mark.log),
        )
        self._keep(file.key, mark)
        self.changes[file.key] = mark

    def take_back(self, log: str, paths: set[str]) -> list[File]:
        """The files that are among these paths, which have no marks and may be the log's."""
        keys = {key for path in (log, *paths) for key in self._keys_by_path.get(path, ())}
        if not keys:
            return []
        found = regular_files(paths)
        folder = _folder_identity(log)
        files = []
        for key in sorted(keys):
            mark = self._marks[key]
            if any(_is_back(mark, folder, path, status) for path, status in found.items()):
                files.append(File(key, replace(self._drop(key), vanished_ns=0, vanished_from="")))
        return files

    def expire(self) -> None:
        while self._marks:
            key, mark = next(iter(self._marks.items()))
            kept_s = KEPT_S if len(self._marks) <= KEPT_MAX else KEPT_AT_LEAST_S
            if time.time() - mark.vanished_ns / 1e9 < kept_s:
                return
            self._drop(key)

    def _keep(self, key: str, mark: Mark) -> None:
        self._marks[key] = mark
        for path in mark.path, mark.log:
            self._keys_by_path[path].add(key)

    def _drop(self, key: str) -> Mark:
        mark = self._marks.pop(key)
        for path in {mark.path, mark.log}:
            self._keys_by_path[path].remove(key)
            if not self._keys_by_path[path]:
                del self._keys_by_path[path]
        self.changes[key] = None
        return mark


def _folder_identity(path: str) -> str:
    try:
        status = Path(path).parent.stat()
    except OSError:
        return ""
    return f"{status.st_dev}:{status.st_ino}"


def _is_back(mark: Mark, folder: str, path: str, status: os.stat_result) -> bool:
    """Name, content and inode prove nothing: a new file in a drop folder may have all three."""
    is_same_inode = status.st_ino == mark.inode
    if folder == mark.vanished_from:
        # In the folder that it vanished from, a file that has been made or moved since is new.
        was_there = is_same_inode and path == mark.path and status.st_ctime_ns < mark.vanished_ns
        if not was_there:
            return False
    with suppress(OSError, InputError), opened(path, status) as content:
        if status.st_mtime_ns == mark.modified_ns or not mark.modified_ns:
            return mark.fits(content.handle) or mark.is_start_of(content)
        may_have_grown = is_same_inode or mark.has_grown or path != mark.path
        return may_have_grown and mark.is_start_of(content) and content.size > mark.checked
    return False
