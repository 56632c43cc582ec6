"""The working copy of one log's files, which the steps of a `RotationPlan` change in turn."""

import os
from pathlib import Path
from typing import NamedTuple

from headrace_services.connectors.files.following import names
from headrace_services.connectors.files.following.listing import FileStats, FolderListing
from headrace_services.connectors.files.following.offsets import TrackedFile


class ScanContext(NamedTuple):
    """What all plans of one scan share."""

    listing: FolderListing
    matching: FileStats
    """The files that match the source's pattern."""
    taken: set[int]
    """The inodes that an offset or a plan has claimed. Plans add to this set."""
    began_ns: int
    """When the source first started."""
    is_first: bool
    """Whether the rotations that predate the source have yet to be recorded."""
    was_down: bool
    """Whether files may have changed while the source was not watching."""


class LogDraft:
    """A log's files as they will be if the plan is applied."""

    def __init__(
        self,
        log: str,
        known: list[TrackedFile],
        inodes: dict[str, int],
        found: FileStats,
        scan: ScanContext,
    ) -> None:
        """`found` holds the files on disk that may belong to the log."""
        self.log = log
        self.scan = scan
        self.known = known
        """The tracker's own files of this log, as the scan found them."""
        self.inodes = inodes
        """The inode, by path, of the log and of each file that is named like its rotation."""
        self.files = {file.key: _copy(file) for file in known}
        """The files that will have an offset, by key."""
        self.unknown = {
            path: found[path]
            for path in sorted(found, key=lambda path: self.age(path, found[path]))
            if found[path].st_ino not in scan.taken
        }
        """The files that no offset has claimed, by path."""
        self.is_ready = True
        """False if some file is changing, so that the decision must wait for a later scan."""
        self._missing_keys = {file.key for file in known if not file.status}

    def age(self, path: str, status: os.stat_result) -> tuple[bool, int, int, str]:
        """Return a sort key that orders the files of a log, oldest first."""
        number = names.parse(Path(path).name).number or 0
        return path == self.log, status.st_mtime_ns, -number, path

    def is_lost(self, key: str) -> bool:
        """Return whether the plan has given up on the missing file with this key."""
        return key not in self.files and key in self._missing_keys

    def predates(self, status: os.stat_result) -> bool:
        """Return whether a file is older than the source and than every file that it reads."""
        times = [file.offset.modified_ns for file in self.known if not file.offset.is_skipped]
        return status.st_mtime_ns < min([self.scan.began_ns, *filter(None, times)])


def _copy(file: TrackedFile) -> TrackedFile:
    """Return a copy of a file's state for a plan to change. The copy borrows the handle."""
    draft = TrackedFile(file.key, file.offset)
    draft.handle = file.handle
    draft.status = file.status
    draft.read_version = file.read_version
    return draft
