"""Finds what has become of a file that is no longer at its path, or no longer begins as it did.

A file that is still open is read on through its handle for a while, because its writer may have it
open too. After that, its offset passes to a copy or an archive that begins with what was read.
"""

import os
import time
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from headrace_services.connectors.files.following import names
from headrace_services.connectors.files.following.content import LogContent
from headrace_services.connectors.files.following.draft import LogDraft
from headrace_services.connectors.files.following.listing import FileStats, regular_files
from headrace_services.connectors.files.following.offsets import (
    WRITING_S,
    TrackedFile,
    opened,
    quiet_s,
    untouched_s,
    version,
)
from headrace_services.formats.records import InputError

UNLISTED_S = 60.0
"""A file that is deleted or moved away is held open until it has been unchanged for this long."""


class MissingFiles:
    """The step of a plan that moves offsets to the files that now have their content."""

    def __init__(self, draft: LogDraft) -> None:
        self._draft = draft

    def resolve(self) -> list[TrackedFile]:
        """Find each missing file. Remove from the draft, and return, the files that are lost."""
        files = self._draft.files
        lost = []
        missing = [file for file in files.values() if not file.status]
        for file in sorted(
            missing, key=lambda file: (file.offset.is_skipped, file.offset.generation)
        ):
            if file.key in files and not self._find(file):
                lost.append(files.pop(file.key))
        for file in list(files.values()):
            if file.is_current and file not in missing:
                self._check_not_rotated(file)
        return lost

    def _check_not_rotated(self, file: TrackedFile) -> None:
        """Move the current file's offset to a rotation, if that is the file that was read.

        A log that is truncated, and then begins as it did before, looks as if it had only grown.
        """
        if not file.offset.size:
            return
        for path, status in self._draft.unknown.items():
            name = names.parse(Path(path).name)
            if not name.is_stamped or name.is_ambiguous or self._draft.predates(status):
                continue
            with suppress(InputError, PermissionError), opened(path, status) as rotation:
                if self._draft.scan.is_first or not self._continues(file, rotation):
                    continue
                with file.opened() as current:
                    if rotation.is_prefix_of(current):
                        continue
                assert file.status
                current_status = file.status
                self._move(file, path, status)
                self._draft.unknown[self._draft.log] = current_status
                return

    def _find(self, file: TrackedFile) -> bool:
        """Give a missing file's offset to the file with its content. Return False if lost."""
        offset = file.offset
        status = None
        if file.handle is not None and offset.matches_sample(file.handle):
            status = os.fstat(file.handle)
            at_path = self._draft.unknown.get(offset.path)
            if at_path and at_path.st_ino == offset.inode:
                status = None  # It has been written anew in place.
        if status:
            is_replaced = not status.st_nlink and self._draft.inodes.keys() == {self._draft.log}
            if is_replaced and self._take_over(file, self._same_path(file)):
                return True
            # Its writer may still have it open, and add lines that no copy has.
            hold_s = UNLISTED_S if offset.has_grown or status.st_nlink else WRITING_S
            if not offset.is_unlisted or untouched_s(status) < hold_s or _is_behind(file, status):
                file.offset = replace(offset, is_unlisted=True)
                file.status = status
                return True
        if self._take_over(file, self._successors(file)):
            return True
        self._wait_for_rewrite(file)
        return False

    def _same_path(self, file: TrackedFile) -> FileStats:
        """Return the unknown file that is now at a missing file's path, if there is any."""
        path = file.offset.path
        if file.offset.is_unlisted or path not in self._draft.unknown:
            return {}
        return {path: self._draft.unknown[path]}

    def _successors(self, file: TrackedFile) -> FileStats:
        """Return the files that a missing file may have become, the likeliest first."""
        copies = [copy for copy in self._draft.files.values() if copy.offset.copy_of]
        if file.offset.is_skipped:
            copies = []
        copies.sort(key=lambda copy: (copy.offset.copy_of != file.key, -copy.offset.checked))
        found = {copy.offset.path: copy.status for copy in copies if copy.status}
        others = dict(self._draft.unknown)
        others.pop(self._draft.log, None)
        found |= others | self._same_path(file)
        if file.is_current and self._draft.log in self._draft.inodes:
            # It has been replaced, so a copy under a name of any kind is its rotation.
            alike = regular_files(
                self._draft.scan.listing.with_stem(self._draft.log) - {self._draft.log}
            )
            found |= {
                p: status
                for p, status in alike.items()
                if status.st_ino not in self._draft.scan.taken
            }
        return found

    def _take_over(self, file: TrackedFile, candidates: FileStats) -> bool:
        """Move a file's offset to the first candidate that continues it, or return False."""
        if not file.offset.size:
            return False
        for path, status in candidates.items():
            with suppress(InputError, PermissionError):
                with opened(path, status) as content:
                    is_successor = self._continues(file, content)
                if is_successor:
                    self._move(file, path, status)
                    return True
        return False

    def _continues(self, file: TrackedFile, content: LogContent) -> bool:
        """Return whether `content` begins with what was read of `file`.

        A copy of an older generation that happens to begin in the same way does not count.
        """
        if not file.offset.is_start_of(content):
            return False
        if file.offset.copy_of and not self._draft.is_lost(file.offset.copy_of):
            return (
                content.size == file.offset.checked
            )  # What has grown since must be compared anew.
        for other in self._draft.files.values():
            if (
                other.status
                and not other.offset.is_skipped
                and other.offset.generation < file.offset.generation
            ):
                with other.opened() as theirs:
                    if content.is_prefix_of(theirs):
                        return False
        return True

    def _move(self, file: TrackedFile, path: str, status: os.stat_result) -> None:
        """Transfer a file's offset to the file at `path`, and drop any other offset for it."""
        with opened(path, status) as content:
            file.offset = file.offset.moved_to(path, content)
        file.status = status
        file.handle = None
        self._draft.unknown.pop(path, None)
        for other in list(self._draft.files.values()):
            is_there = other.status and other.offset.path == path and not other.offset.is_unlisted
            if is_there and other is not file:
                del self._draft.files[other.key]

    def _wait_for_rewrite(self, file: TrackedFile) -> None:
        """Postpone the plan while a file is being rewritten, as it may yet begin as it did."""
        status = self._same_path(file).get(file.offset.path)
        if not (status and file.offset.size and not file.offset.is_skipped):
            return
        known = next(known for known in self._draft.known if known.key == file.key)
        known.missing_since = known.missing_since or time.monotonic()
        has_time = time.monotonic() - known.missing_since < WRITING_S
        if has_time and status.st_size < file.offset.size and quiet_s(status) < WRITING_S:
            self._draft.is_ready = False


def _is_behind(file: TrackedFile, status: os.stat_result) -> bool:
    return file.read_version != version(status)
