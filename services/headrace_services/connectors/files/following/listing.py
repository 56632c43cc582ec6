"""Lists the files that match a source's pattern, and nearby files that may be their rotations."""

import fnmatch
import glob
import os
import re
import stat
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from headrace_services.connectors.files.following import names
from headrace_services.connectors.files.following.offsets import quiet_s

FileStats = dict[str, os.stat_result]
_TRUSTED_AFTER_S = 2.0
"""A folder's mtime is coarse, so a listing made this soon after a change is not cached."""


def regular_files(paths: Iterable[str]) -> FileStats:
    """Return the status of each of the paths that is a regular file."""
    found = {}
    for path in paths:
        with suppress(OSError):
            status = os.stat(path)  # noqa: PTH116  # It is called for every file in every scan.
            if stat.S_ISREG(status.st_mode):
                found[path] = status
    return found


class _Folder:
    """The entries of one folder, indexed."""

    def __init__(self, path: str) -> None:
        self.paths: dict[str, str] = {}
        self.by_inode: dict[int, str] = {}
        self.by_log: dict[str, set[str]] = defaultdict(set)
        self.subfolders: list[str] = []
        self.trusted_at_ns: int | None = None
        with suppress(OSError):
            status = Path(path).stat()
            for entry in list(os.scandir(path)):
                if entry.is_dir():
                    self.subfolders.append(entry.path)
                    continue
                self.paths[entry.name] = entry.path
                self.by_inode[entry.inode()] = entry.path
                name = names.parse(entry.name)
                self.by_log[name.log].add(entry.path)
                self.by_log[name.plain].add(entry.path)
            if quiet_s(status) > _TRUSTED_AFTER_S:
                self.trusted_at_ns = status.st_mtime_ns


class FolderListing:
    """A cached listing of the folders that a source reads.

    A log's rotations are looked for in its folder, in that folder's subfolders, and in `olddir`.
    """

    def __init__(self, url: str, olddir: str) -> None:
        self._pattern = str(Path(glob.escape(url), "*")) if Path(url).is_dir() else url
        self._olddir = olddir
        self._folders: dict[str, _Folder] = {}
        self._earlier: dict[str, _Folder] = {}
        self._around: dict[str, list[_Folder]] = {}

    @property
    def only_path(self) -> str | None:
        """The source's path, if it names one file."""
        return None if glob.has_magic(self._pattern) else self._pattern

    def matching(self) -> tuple[FileStats, set[str]]:
        """Return the files that match, and the matching logs that may exist only as rotations."""
        if self.only_path:
            return regular_files([self.only_path]), {self.only_path}
        wider = self._pattern if self._pattern.endswith("*") else self._pattern + "*"
        is_match = re.compile(fnmatch.translate(Path(self._pattern).name)).match
        paths = []
        logs = set()
        for path in glob.glob(wider, recursive=True):  # noqa: PTH207  # Path.glob takes hidden files.
            parent, own = os.path.split(path)
            if is_match(own):
                paths.append(path)
                continue
            name = names.parse(own)
            log = name.plain if name.is_ambiguous else name.log
            if is_match(log):
                logs.add(str(Path(parent, log)))
        return regular_files(paths or [self._pattern]), logs

    def has_changed_since(self, time_ns: int) -> bool:
        """Return whether a matching file may have been added or removed since a time."""
        parent = Path(self._pattern).parent
        if glob.has_magic(str(parent)) or "**" in self._pattern:
            return True
        try:
            return parent.stat().st_mtime_ns > time_ns
        except OSError:
            return True

    def refresh(self) -> None:
        """Begin a new listing, in which any folder that has changed is read again."""
        self._earlier = self._folders
        self._folders = {}
        self._around = {}

    def _folder(self, path: str) -> _Folder:
        if path not in self._folders:
            folder = self._earlier.get(path)
            try:
                is_current = folder and folder.trusted_at_ns == Path(path).stat().st_mtime_ns
            except OSError:
                is_current = False
            self._folders[path] = folder if folder and is_current else _Folder(path)
        return self._folders[path]

    def _near(self, parent: str) -> list[_Folder]:
        """Return the folders in which to look for rotations, with `parent` itself first."""
        if parent not in self._around:
            paths = [parent, *self._folder(parent).subfolders]
            if self._olddir:
                paths.append(os.path.normpath(Path(parent, self._olddir)))
            self._around[parent] = [self._folder(path) for path in dict.fromkeys(paths)]
        return self._around[parent]

    def rotations(self, log: str) -> set[str]:
        """Return the paths that are named like rotations, copies or archives of a log."""
        parent, name = os.path.split(log)
        own, *others = self._near(parent)
        found = own.by_log.get(name, set()) - {log}
        for folder in others:
            if name not in folder.paths:  # Otherwise they are that file's.
                found |= folder.by_log.get(name, set())
        plain = names.parse(name).plain
        if plain != name and plain in own.paths:
            found.add(own.paths[plain])
        return found

    def with_stem(self, log: str) -> set[str]:
        """Return the paths in the log's folder that begin with its name, up to the first dot."""
        parent, name = os.path.split(log)
        stem = name.partition(".")[0]
        return {
            path for other, path in self._folder(parent).paths.items() if other.startswith(stem)
        }

    def with_inode(self, log: str, inode: int) -> set[str]:
        """Return the paths near the log that have an inode."""
        folders = self._near(os.path.split(log)[0])
        return {folder.by_inode[inode] for folder in folders if inode in folder.by_inode}
