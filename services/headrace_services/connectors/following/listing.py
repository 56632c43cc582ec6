"""The files that match a source's pattern, and those nearby that may be their rotations."""

import fnmatch
import glob
import os
import re
import stat
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from headrace_services.connectors.following import names
from headrace_services.connectors.following.marks import quiet_s

Found = dict[str, os.stat_result]
_TRUSTED_AFTER_S = 2.0
"""A folder's time is coarse, so a listing made this soon after a change may lack the next."""


def regular_files(paths: Iterable[str]) -> Found:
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
    """Looks for a log's rotations in its folder, in that one's subfolders, and in `olddir`."""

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

    def matching(self) -> tuple[Found, set[str]]:
        """The files that match, and the paths that match but may be left only as rotations."""
        if self.only_path:
            return regular_files([self.only_path]), {self.only_path}
        wider = self._pattern if self._pattern.endswith("*") else self._pattern + "*"
        is_match = re.compile(fnmatch.translate(Path(self._pattern).name)).match
        paths = []
        logs = set()
        for path in glob.glob(wider, recursive=True):  # noqa: PTH207  # Path.glob takes hidden files.
            home, own = os.path.split(path)
            if is_match(own):
                paths.append(path)
                continue
            name = names.parse(own)
            log = name.plain if name.is_ambiguous else name.log
            if is_match(log):
                logs.add(str(Path(home, log)))
        return regular_files(paths or [self._pattern]), logs

    def has_changed_since(self, time_ns: int) -> bool:
        """Whether a file that matches may have been added or removed since then."""
        home = Path(self._pattern).parent
        if glob.has_magic(str(home)) or "**" in self._pattern:
            return True
        try:
            return home.stat().st_mtime_ns > time_ns
        except OSError:
            return True

    def refresh(self) -> None:
        """Have folders that have changed listed again."""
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

    def _near(self, home: str) -> list[_Folder]:
        """The folder itself comes first."""
        if home not in self._around:
            paths = [home, *self._folder(home).subfolders]
            if self._olddir:
                paths.append(os.path.normpath(Path(home, self._olddir)))
            self._around[home] = [self._folder(path) for path in dict.fromkeys(paths)]
        return self._around[home]

    def rotations(self, log: str) -> set[str]:
        """The paths that are named as the log's rotations, copies or compressed forms are."""
        home, name = os.path.split(log)
        own, *others = self._near(home)
        found = own.by_log.get(name, set()) - {log}
        for folder in others:
            if name not in folder.paths:  # Otherwise they are that file's.
                found |= folder.by_log.get(name, set())
        plain = names.parse(name).plain
        if plain != name and plain in own.paths:
            found.add(own.paths[plain])
        return found

    def with_stem(self, log: str) -> set[str]:
        """The paths in the log's folder whose names begin as the log's does."""
        home, name = os.path.split(log)
        stem = name.partition(".")[0]
        return {path for other, path in self._folder(home).paths.items() if other.startswith(stem)}

    def with_inode(self, log: str, inode: int) -> set[str]:
        folders = self._near(os.path.split(log)[0])
        return {folder.by_inode[inode] for folder in folders if inode in folder.by_inode}
