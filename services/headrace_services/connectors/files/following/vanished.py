"""Keeps the offsets of files that have vanished, in case they were only unreachable for a time."""

import os
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from headrace_services.connectors.files.following.listing import regular_files
from headrace_services.connectors.files.following.offsets import FileOffset, TrackedFile, opened
from headrace_services.formats.records import InputError

KEPT_S = 7 * 86_400.0
KEPT_MAX = 10_000
KEPT_AT_LEAST_S = 3600.0
"""Offsets beyond `KEPT_MAX` are kept this long, as an unmounted share takes all its files away."""


class VanishedFiles:
    """Tells a file that has returned, as on a remounted share, from a new file that resembles it."""

    def __init__(self, offsets: dict[str, FileOffset]) -> None:
        self._offsets: dict[str, FileOffset] = {}
        """The offsets by key, in the order in which their files vanished."""
        self._keys_by_path: dict[str, set[str]] = defaultdict(set)
        self.changes: dict[str, FileOffset | None] = {}
        """The changes that have yet to be stored, by key. None deletes an offset."""
        for key in sorted(offsets, key=lambda key: offsets[key].vanished_ns):
            self._keep(key, offsets[key])

    def add(self, file: TrackedFile) -> None:
        """Keep the offset of a file that the scan cannot find. Call this before closing its handle."""
        is_deleted = file.handle is not None and not os.fstat(file.handle).st_nlink
        if is_deleted or not file.offset.size:
            return
        offset = replace(
            file.offset,
            is_unlisted=False,
            vanished_ns=time.time_ns(),
            vanished_from=_folder_identity(file.offset.log),
        )
        self._keep(file.key, offset)
        self.changes[file.key] = offset

    def reclaim(self, log: str, paths: set[str]) -> list[TrackedFile]:
        """Remove and return the vanished files that are among `paths`, a log's untracked files."""
        keys = {key for path in (log, *paths) for key in self._keys_by_path.get(path, ())}
        if not keys:
            return []
        found = regular_files(paths)
        folder = _folder_identity(log)
        files = []
        for key in sorted(keys):
            offset = self._offsets[key]
            if any(_is_back(offset, folder, path, status) for path, status in found.items()):
                files.append(
                    TrackedFile(key, replace(self._drop(key), vanished_ns=0, vanished_from=""))
                )
        return files

    def expire(self) -> None:
        """Drop the offsets that have been kept for long enough."""
        while self._offsets:
            key, offset = next(iter(self._offsets.items()))
            kept_s = KEPT_S if len(self._offsets) <= KEPT_MAX else KEPT_AT_LEAST_S
            if time.time() - offset.vanished_ns / 1e9 < kept_s:
                return
            self._drop(key)

    def _keep(self, key: str, offset: FileOffset) -> None:
        self._offsets[key] = offset
        for path in offset.path, offset.log:
            self._keys_by_path[path].add(key)

    def _drop(self, key: str) -> FileOffset:
        offset = self._offsets.pop(key)
        for path in {offset.path, offset.log}:
            self._keys_by_path[path].remove(key)
            if not self._keys_by_path[path]:
                del self._keys_by_path[path]
        self.changes[key] = None
        return offset


def _folder_identity(path: str) -> str:
    try:
        status = Path(path).parent.stat()
    except OSError:
        return ""
    return f"{status.st_dev}:{status.st_ino}"


def _is_back(offset: FileOffset, folder: str, path: str, status: os.stat_result) -> bool:
    """Return whether the file at `path` is the vanished file.

    Name, content and inode do not prove it: a new file in a drop folder may match in all three.
    """
    is_same_inode = status.st_ino == offset.inode
    if folder == offset.vanished_from:
        # In the folder that it vanished from, a file that has been made or moved since is new.
        was_there = (
            is_same_inode and path == offset.path and status.st_ctime_ns < offset.vanished_ns
        )
        if not was_there:
            return False
    with suppress(OSError, InputError), opened(path, status) as content:
        if status.st_mtime_ns == offset.modified_ns or not offset.modified_ns:
            return offset.matches_sample(content.handle) or offset.is_start_of(content)
        may_have_grown = is_same_inode or offset.has_grown or path != offset.path
        return may_have_grown and offset.is_start_of(content) and content.size > offset.checked
    return False
