"""Decides whether a file that has no offset is to be read.

A file is skipped if it is a copy of another file of the log, or a rotation that predates the source.
A file that is still being copied or compressed is left for a later scan.
"""

import os
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from headrace_services.connectors.files.following import names
from headrace_services.connectors.files.following.content import sample
from headrace_services.connectors.files.following.draft import LogDraft
from headrace_services.connectors.files.following.offsets import (
    WRITING_S,
    FileOffset,
    TrackedFile,
    opened,
    quiet_s,
)
from headrace_services.formats.records import InputError


class UnknownFiles:
    """The step of a plan that gives offsets to the files that have none."""

    def __init__(
        self, draft: LogDraft, previous: TrackedFile | None, link_targets: set[str]
    ) -> None:
        """`previous` is the log's newest known generation, whose CSV header a new file may need.

        `link_targets` are the files that the log has pointed to, if it is a symbolic link.
        """
        self._draft = draft
        self._previous = previous
        self._link_targets = link_targets

    def resolve(self) -> None:
        """Decide on each unknown file, oldest first."""
        draft = self._draft
        for file in list(draft.files.values()):
            if file.offset.copy_of:
                self._check_still_a_copy(file)
        for path, status in sorted(draft.unknown.items(), key=lambda item: draft.age(*item)):
            self._admit(path, status)

    def _check_still_a_copy(self, file: TrackedFile) -> None:
        """Compare a copy that has grown with its original, and make it unknown if they differ."""
        assert file.status
        if file.status.st_size <= file.offset.size:
            return
        original = self._draft.files.get(file.offset.copy_of)
        with suppress(InputError), file.opened() as content:
            is_copy = self._draft.is_lost(file.offset.copy_of)
            if original:
                with original.opened() as theirs:
                    is_copy = content.is_prefix_of(theirs)
                    if not original.offset.matches_sample(theirs.handle):
                        self._draft.is_ready = False
            if is_copy:
                file.offset = self._offset_of_copy(
                    file.offset.path, file.status, file.offset.copy_of
                )
            else:
                del self._draft.files[file.key]
                self._draft.unknown[file.offset.path] = file.status

    def _admit(self, path: str, status: os.stat_result) -> None:
        """Give an unknown file an offset for reading or for skipping it, or leave it alone."""
        is_matching = path in self._draft.scan.matching
        name = names.parse(Path(path).name)
        if path == self._draft.log:
            if is_matching:
                self._add(path, status)
            return
        if not status.st_size:
            return
        if names.is_unreadable_archive(path) and name.is_stamped:
            self._skip(path, status)
            return
        try:
            with opened(path, status) as content:
                if not content.read(0, 1):
                    return  # It is empty, or only a hole has been copied so far.
            original = self._original_of(path, status)
        except InputError, PermissionError:
            original = None
            if str(Path(path).with_name(name.plain)) in self._draft.inodes.keys() - {path}:
                return  # It is being compressed.
        if original and not original.offset.size and not original.offset.is_skipped:
            return  # Until some of the original has been read, its truncation would go unseen.
        if original:
            offset = self._offset_of_copy(path, status, original.offset.copy_of or original.key)
            self._put(offset, status)
        elif path in self._link_targets or self._is_unread(path, status):
            self._add(path, status)
        elif self._is_rotation(name) or is_matching:
            self._skip(path, status)

    def _original_of(self, path: str, status: os.stat_result) -> TrackedFile | None:
        """Return the file that `path` is a copy of, or None. The original may be unknown too."""
        name = names.parse(Path(path).name)
        originals = [
            file
            for file in self._draft.files.values()
            if _may_be_copied(file, name, self._draft.known)
        ]
        for other in self._draft.log, f"{self._draft.log}.tmp":
            found = self._draft.unknown.get(other)
            if other != path and found:
                originals.append(
                    TrackedFile("", FileOffset(other, found.st_ino, log=self._draft.log))
                )
        with opened(path, status) as copy:
            has_source = any(f.name == name.plain and not f.offset.is_unlisted for f in originals)
            if copy.codec and has_source and quiet_s(status) < WRITING_S:
                raise InputError("it may be half written")
            for file in originals:
                with file.opened() as content:
                    if copy.is_prefix_of(content):
                        return file
        return None

    def _is_unread(self, path: str, status: os.stat_result) -> bool:
        """Return whether a file, which is not a copy, has lines that the source must read."""
        name = names.parse(Path(path).name)
        is_matching = path in self._draft.scan.matching
        is_archive = name.plain != Path(path).name
        if is_matching and not (self._draft.scan.is_first and is_archive):
            return True
        if self._draft.scan.is_first:
            if self._is_newer_than_read(status):
                return is_matching or name.is_stamped
            # The archives of a log that is there are its history.
            is_history = path.startswith((f"{self._draft.log}.", f"{self._draft.log}-"))
            return is_matching and not (
                is_history and (self._draft.log in self._draft.inodes or self._draft.known)
            )
        if not self._is_rotation(name) or self._draft.predates(status):
            return False
        is_undisturbed = any(f.is_current and f.offset.size for f in self._draft.files.values())
        return not (name.is_ambiguous and is_undisturbed)

    def _is_rotation(self, name: names.RotationName) -> bool:
        """Return whether a name has a rotation's number or date, or is the log's, compressed."""
        return name.is_stamped or name.plain == Path(self._draft.log).name

    def _is_newer_than_read(self, status: os.stat_result) -> bool:
        """Return whether a rotation is newer than the known files, and the log has left them."""
        files = [
            self._draft.files.get(file.key)
            for file in self._draft.known
            if not file.offset.is_skipped
        ]
        found = [file for file in files if file and file.status]
        if not found or any(file.is_current and file.offset.size for file in found):
            return False
        rotations = [file for file in found if not file.is_current]
        return bool(rotations) and all(
            file.status and status.st_mtime_ns > file.status.st_mtime_ns for file in rotations
        )

    def _add(self, path: str, status: os.stat_result) -> None:
        """Track a file that is to be read from its start."""
        offset = FileOffset(
            path,
            status.st_ino,
            log=self._draft.log,
            modified_ns=status.st_mtime_ns,
            unread=status.st_size,
            header=self._previous.offset.header if self._previous else b"",
        )
        self._put(offset, status)

    def _skip(self, path: str, status: os.stat_result) -> None:
        """Track a file that must not be read, so that later scans do not take it for new."""
        offset = FileOffset(
            path,
            status.st_ino,
            log=self._draft.log,
            modified_ns=status.st_mtime_ns,
            is_skipped=True,
        )
        with suppress(PermissionError), opened(path, status) as content:
            offset = replace(
                offset, size=status.st_size, sample=sample(content.handle, status.st_size)
            )
        self._put(offset, status)

    def _offset_of_copy(self, path: str, status: os.stat_result, copy_of: str) -> FileOffset:
        """Return the offset of a skipped copy, with a fingerprint of all its content."""
        with opened(path, status) as content:
            offset = FileOffset(
                path, status.st_ino, log=self._draft.log, is_skipped=True, copy_of=copy_of
            )
            return replace(offset.covering(content, content.size), modified_ns=status.st_mtime_ns)

    def _put(self, offset: FileOffset, status: os.stat_result) -> None:
        if any(
            file.status and file.offset.inode == offset.inode for file in self._draft.files.values()
        ):
            return  # It is a link to a known file.
        file = TrackedFile(os.urandom(8).hex(), offset)
        file.status = status
        self._draft.files[file.key] = file


def _may_be_copied(file: TrackedFile, copy: names.RotationName, known: list[TrackedFile]) -> bool:
    """Return whether rotation could make a file with the name `copy` by copying `file`."""
    if not file.status:
        return False
    name = names.parse(file.name)
    if (
        file.offset.is_unlisted
        or not name.is_stamped
        or file.is_current
        or name.plain == copy.plain
    ):
        return True
    was_there = any(other.key == file.key and other.status for other in known)
    if not was_there or name.number is None or copy.number is None:
        return False
    return name.number < copy.number
