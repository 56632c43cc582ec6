"""Decides what has become of one log's missing files, and what its unknown files are."""

import os
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from headrace_services.connectors.following import names
from headrace_services.connectors.following.content import LogContent, sample
from headrace_services.connectors.following.symlinks import targets_between
from headrace_services.connectors.following.listing import FolderListing, FileStats, regular_files
from headrace_services.connectors.following.losses import LossCheck
from headrace_services.connectors.following.offsets import (
    TrackedFile,
    Gap,
    FileOffset,
    opened,
    quiet_s,
    untouched_s,
    version,
)
from headrace_services.formats.records import InputError

UNLISTED_S = 60.0
"""A file that is deleted or moved out of sight is held open until it has been left alone this long."""
WRITING_S = 1.0
"""A file that has changed more lately than this may be half written."""


class ScanContext(NamedTuple):
    """What all plans of one scan share."""

    listing: FolderListing
    matching: FileStats
    taken: set[int]
    """The inodes that a mark or a plan has claimed. Plans add to it."""
    began_ns: int
    is_first: bool
    was_down: bool


class RotationPlan:
    """The changes to one log's marks. Making it changes none."""

    def __init__(self, log: str, known: list[TrackedFile], paths: set[str], scan: ScanContext) -> None:
        """`paths` are the files that may be the log's and have no mark."""
        self._log = log
        self._scan = scan
        self.known = known
        self.gaps: list[Gap] = []
        self.lost_keys: list[str] = []
        self.is_ready = True
        self._previous = max(
            (file for file in known if not file.offset.is_skipped),
            key=lambda file: file.offset.generation,
            default=None,
        )
        self._missing = [file for file in known if not file.status]
        self._names = self._look()
        self._in_sight = self._inodes_in_sight()
        self._link_targets = self._passed_link_targets()
        found = regular_files(paths | self._names.keys() | self._link_targets)
        self._unknown = {
            path: found[path]
            for path in sorted(found, key=lambda path: self._age(path, found[path]))
            if found[path].st_ino not in scan.taken
        }
        self._files = {file.key: _draft(file) for file in known}
        inodes = [status.st_ino for status in self._unknown.values()]
        try:
            self._decide()
        except FileNotFoundError:
            self.is_ready = False
        if self.is_ready:
            inodes = [file.offset.inode for file in self._files.values()]
        scan.taken.update(inodes)

    def still_holds(self) -> bool:
        return self._look() == self._names and self._inodes_in_sight() == self._in_sight

    def apply(self, files: dict[str, TrackedFile]) -> None:
        for file in self.known:
            if file.key not in self._files:
                files.pop(file.key).close()
        for key, draft in self._files.items():
            file = files.setdefault(key, TrackedFile(key, draft.offset))
            if draft.offset.inode != file.offset.inode:
                file.close()
            file.offset = draft.offset
            file.status = draft.status
            file.missing_since = None
            file.provisional_sample = draft.provisional_sample

    def _look(self) -> dict[str, int]:
        listing = self._scan.listing
        paths = {self._log, *listing.rotations(self._log)}
        for file in self._missing:
            paths |= listing.rotations(file.offset.path)
        return {path: status.st_ino for path, status in regular_files(paths).items()}

    def _inodes_in_sight(self) -> list[set[str]]:
        listing = self._scan.listing
        return [listing.with_inode(self._log, file.offset.inode) for file in self._missing]

    def _passed_link_targets(self) -> set[str]:
        """If the log is a link that has moved on, the files that it has pointed to meanwhile."""
        previous = self._previous
        link = Path(self._log)
        if not (previous and previous.status and link.is_symlink()) or previous.is_current:
            return set()
        if previous.offset.is_unlisted or self._names.get(self._log) in self._scan.taken:
            return set()
        target = str(link.resolve())
        paths = targets_between(str(Path(previous.offset.path).resolve()), target)
        if paths is None and self._scan.was_down and self._log in self._names:
            known = (
                f"the link {link} moved from {previous.offset.path} to {target} while Headrace was "
                "down, and any file that it pointed to in between has not been read"
            )
            self.gaps.append(previous.gap(known))
        in_sight = {*self._names.values(), *(s.st_ino for s in self._scan.matching.values())}
        return {
            path
            for path, status in regular_files(paths or ()).items()
            if status.st_ino not in in_sight and status.st_mtime_ns >= previous.offset.modified_ns
        }

    def _age(self, path: str, status: os.stat_result) -> tuple[bool, int, int, str]:
        """Sorts the files of a log, oldest first."""
        number = names.parse(Path(path).name).number or 0
        return path == self._log, status.st_mtime_ns, -number, path

    def _decide(self) -> None:
        for file in self.known:
            if file.status and not file.offset.is_unlisted:
                path = file.offset.path
                if Path(path).stat().st_ino != file.offset.inode:
                    raise FileNotFoundError(path)  # It has been renamed since the scan began.
        lost = []
        missing = [file for file in self._files.values() if not file.status]
        for file in sorted(missing, key=lambda file: (file.offset.is_skipped, file.offset.generation)):
            if file.key in self._files and not self._find(file):
                lost.append(self._files.pop(file.key))
        for file in list(self._files.values()):
            if file.is_current and file not in missing:
                self._check_not_rotated(file)
        for file in list(self._files.values()):
            if file.offset.copy_of:
                self._check_still_a_copy(file)
        for path, status in sorted(self._unknown.items(), key=lambda item: self._age(*item)):
            self._admit(path, status)
        self._number_unread()
        self._account_for(lost)
        self._sample_unread_log()

    # Missing files

    def _check_not_rotated(self, file: TrackedFile) -> None:
        """A log that is truncated and begins again as it did before looks as if it had only grown."""
        if not file.offset.size:
            return
        for path, status in self._unknown.items():
            name = names.parse(Path(path).name)
            if not name.is_stamped or name.is_ambiguous or self._predates(status):
                continue
            with suppress(InputError, PermissionError), opened(path, status) as rotation:
                if self._scan.is_first or not self._continues(file, rotation):
                    continue
                with file.opened() as current:
                    if rotation.is_prefix_of(current):
                        continue
                assert file.status
                current_status = file.status
                self._move(file, path, status)
                self._unknown[self._log] = current_status
                return

    def _find(self, file: TrackedFile) -> bool:
        """Give a missing file's mark to whatever has its content now."""
        offset = file.offset
        status = None
        if file.handle is not None and offset.matches_sample(file.handle):
            status = os.fstat(file.handle)
            at_path = self._unknown.get(offset.path)
            if at_path and at_path.st_ino == offset.inode:
                status = None  # It has been written anew in place.
        if status:
            is_replaced = not status.st_nlink and self._names.keys() == {self._log}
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
        path = file.offset.path
        if file.offset.is_unlisted or path not in self._unknown:
            return {}
        return {path: self._unknown[path]}

    def _successors(self, file: TrackedFile) -> FileStats:
        """The files that a missing one may have become, the likeliest first."""
        copies = [copy for copy in self._files.values() if copy.offset.copy_of]
        if file.offset.is_skipped:
            copies = []
        copies.sort(key=lambda copy: (copy.offset.copy_of != file.key, -copy.offset.checked))
        found = {copy.offset.path: copy.status for copy in copies if copy.status}
        others = dict(self._unknown)
        others.pop(self._log, None)
        found |= others | self._same_path(file)
        if file.is_current and self._log in self._names:
            # It has been replaced, so a copy under a name of any kind is its rotation.
            alike = regular_files(self._scan.listing.with_stem(self._log) - {self._log})
            found |= {
                p: status for p, status in alike.items() if status.st_ino not in self._scan.taken
            }
        return found

    def _take_over(self, file: TrackedFile, candidates: FileStats) -> bool:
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
        """Whether some content begins as a file did, and is no copy of an older one that begins alike."""
        if not file.offset.is_start_of(content):
            return False
        if file.offset.copy_of and not self._is_lost(file.offset.copy_of):
            return content.size == file.offset.checked  # What has grown since must be compared anew.
        for other in self._files.values():
            if (
                other.status
                and not other.offset.is_skipped
                and other.offset.generation < file.offset.generation
            ):
                with other.opened() as theirs:
                    if content.is_prefix_of(theirs):
                        return False
        return True

    def _is_lost(self, key: str) -> bool:
        """Whether this plan has given up on that file."""
        return key not in self._files and any(file.key == key for file in self._missing)

    def _move(self, file: TrackedFile, path: str, status: os.stat_result) -> None:
        with opened(path, status) as content:
            file.offset = file.offset.moved_to(path, content)
        file.status = status
        file.handle = None
        self._unknown.pop(path, None)
        for other in list(self._files.values()):
            is_there = other.status and other.offset.path == path and not other.offset.is_unlisted
            if is_there and other is not file:
                del self._files[other.key]

    def _wait_for_rewrite(self, file: TrackedFile) -> None:
        """A file that is being written anew may yet come to begin as it did."""
        status = self._same_path(file).get(file.offset.path)
        if not (status and file.offset.size and not file.offset.is_skipped):
            return
        known = next(known for known in self.known if known.key == file.key)
        known.missing_since = known.missing_since or time.monotonic()
        has_time = time.monotonic() - known.missing_since < WRITING_S
        if has_time and status.st_size < file.offset.size and quiet_s(status) < WRITING_S:
            self.is_ready = False

    # Unknown files

    def _check_still_a_copy(self, file: TrackedFile) -> None:
        """A file that only began as another does is read after all."""
        assert file.status
        if file.status.st_size <= file.offset.size:
            return
        original = self._files.get(file.offset.copy_of)
        with suppress(InputError), file.opened() as content:
            is_copy = self._is_lost(file.offset.copy_of)
            if original:
                with original.opened() as theirs:
                    is_copy = content.is_prefix_of(theirs)
                    if not original.offset.matches_sample(theirs.handle):
                        self.is_ready = False
            if is_copy:
                file.offset = self._offset_of_copy(file.offset.path, file.status, file.offset.copy_of)
            else:
                del self._files[file.key]
                self._unknown[file.offset.path] = file.status

    def _admit(self, path: str, status: os.stat_result) -> None:
        is_matching = path in self._scan.matching
        name = names.parse(Path(path).name)
        if path == self._log:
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
        except (InputError, PermissionError):
            original = None
            if str(Path(path).with_name(name.plain)) in self._names.keys() - {path}:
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
        """The file that this one is a copy of, which may have no mark yet."""
        name = names.parse(Path(path).name)
        originals = [
            file for file in self._files.values() if _may_be_copied(file, name, self.known)
        ]
        for other in self._log, f"{self._log}.tmp":
            if other != path and (found := self._unknown.get(other)):
                originals.append(TrackedFile("", FileOffset(other, found.st_ino, log=self._log)))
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
        """Whether a file that is no copy has lines for this source."""
        name = names.parse(Path(path).name)
        is_matching = path in self._scan.matching
        is_archive = name.plain != Path(path).name
        if is_matching and not (self._scan.is_first and is_archive):
            return True
        if self._scan.is_first:
            if self._is_newer_than_read(status):
                return is_matching or name.is_stamped
            # The archives of a log that is there are its history.
            is_history = path.startswith((f"{self._log}.", f"{self._log}-"))
            return is_matching and not (is_history and (self._log in self._names or self.known))
        if not self._is_rotation(name) or self._predates(status):
            return False
        is_undisturbed = any(f.is_current and f.offset.size for f in self._files.values())
        return not (name.is_ambiguous and is_undisturbed)

    def _is_rotation(self, name: names.RotationName) -> bool:
        """Whether it has a rotation's number or date, or is the log compressed in place."""
        return name.is_stamped or name.plain == Path(self._log).name

    def _is_newer_than_read(self, status: os.stat_result) -> bool:
        """Whether a rotation is later than all that have marks, and the log has moved on from those."""
        files = [self._files.get(file.key) for file in self.known if not file.offset.is_skipped]
        found = [file for file in files if file and file.status]
        if not found or any(file.is_current and file.offset.size for file in found):
            return False
        return all(
            file.is_current or (file.status and status.st_mtime_ns > file.status.st_mtime_ns)
            for file in found
        ) and any(not file.is_current for file in found)

    def _predates(self, status: os.stat_result) -> bool:
        times = [file.offset.modified_ns for file in self.known if not file.offset.is_skipped]
        return status.st_mtime_ns < min([self._scan.began_ns, *filter(None, times)])

    def _add(self, path: str, status: os.stat_result) -> None:
        offset = FileOffset(
            path,
            status.st_ino,
            log=self._log,
            modified_ns=status.st_mtime_ns,
            unread=status.st_size,
            header=self._previous.offset.header if self._previous else b"",
        )
        self._put(offset, status)

    def _number_unread(self) -> None:
        """Put the files that wait to be read after the others, in the order of their age."""
        files = [file for file in self._files.values() if not file.offset.is_skipped]
        generation = max((file.offset.generation for file in files), default=0)
        known = {file.key for file in self.known}
        if all(file.key in known for file in files):
            return
        waiting = [
            (self._age(file.offset.path if file.is_current else file.name, file.status), file)
            for file in files
            if file.status and (file.is_current or not (file.offset.size or file.read_version))
        ]
        for _, file in sorted(waiting, key=lambda pair: pair[0]):
            generation += 1
            file.offset = replace(file.offset, generation=generation)

    def _sample_unread_log(self) -> None:
        """Until some of it is read, its mark could not show that it has been truncated and refilled."""
        for file in self._files.values():
            if file.status and file.is_current and not file.offset.size and len(self._files) > 1:
                with suppress(PermissionError), file.opened() as content:
                    size = file.status.st_size
                    file.provisional_sample = size, sample(content.handle, size)

    def _skip(self, path: str, status: os.stat_result) -> None:
        offset = FileOffset(
            path, status.st_ino, log=self._log, modified_ns=status.st_mtime_ns, is_skipped=True
        )
        with suppress(PermissionError), opened(path, status) as content:
            offset = replace(offset, size=status.st_size, sample=sample(content.handle, status.st_size))
        self._put(offset, status)

    def _offset_of_copy(self, path: str, status: os.stat_result, copy_of: str) -> FileOffset:
        with opened(path, status) as content:
            offset = FileOffset(path, status.st_ino, log=self._log, is_skipped=True, copy_of=copy_of)
            return replace(offset.covering(content, content.size), modified_ns=status.st_mtime_ns)

    def _put(self, offset: FileOffset, status: os.stat_result) -> None:
        if any(file.status and file.offset.inode == offset.inode for file in self._files.values()):
            return  # It is a link to a known file.
        file = TrackedFile(os.urandom(8).hex(), offset)
        file.status = status
        self._files[file.key] = file

    def _account_for(self, lost: list[TrackedFile]) -> None:
        known = {file.key for file in self.known}
        self.lost_keys = [file.key for file in lost]
        self.gaps += LossCheck(
            self._log,
            is_there=self._log in self._names,
            is_only_file=self._log == self._scan.listing.only_path,
            was_down=self._scan.was_down,
        ).gaps(
            lost,
            kept=[file for file in self._files.values() if file.key in known],
            new=[file for file in self._files.values() if file.key not in known],
        )


def _draft(file: TrackedFile) -> TrackedFile:
    """A copy for a plan to change. It borrows the handle."""
    draft = TrackedFile(file.key, file.offset)
    draft.handle = file.handle
    draft.status = file.status
    draft.read_version = file.read_version
    return draft


def _is_behind(file: TrackedFile, status: os.stat_result) -> bool:
    return file.read_version != version(status)


def _may_be_copied(file: TrackedFile, copy: names.RotationName, known: list[TrackedFile]) -> bool:
    """Whether rotation makes a file of that name by copying this one."""
    if not file.status:
        return False
    name = names.parse(file.name)
    if file.offset.is_unlisted or not name.is_stamped or file.is_current or name.plain == copy.plain:
        return True
    was_there = any(other.key == file.key and other.status for other in known)
    return (
        was_there
        and None not in (name.number, copy.number)
        and (name.number or 0) < (copy.number or 0)
    )
