"""Works out, at each scan, where every known file is now, and which files are new.

A file is identified by the content that has been read from it, not by its name. A scan has three
steps.

1. A file that is still at its path, or has been renamed, is found by its inode.
2. A file that has been truncated or deleted passes its offset to the copy or the archive that
   begins with what was read. If there is no such file, lines may be missing, which is a gap.
3. A file that no offset claims is new, unless it is a copy of a known file, predates the source, or
   had vanished and has returned.

Rotation can continue during a scan. So steps 2 and 3 only make a `RotationPlan` for each log. The
plan is applied if the log's files still have the same names afterwards. Otherwise the next scan
makes a new plan.
"""

import os
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from headrace_services.connectors.files.following import names
from headrace_services.connectors.files.following.draft import ScanContext
from headrace_services.connectors.files.following.listing import (
    FileStats,
    FolderListing,
    regular_files,
)
from headrace_services.connectors.files.following.offsets import (
    FileOffset,
    Gap,
    TrackedFile,
    opened,
    quiet_s,
    untouched_s,
    version,
)
from headrace_services.connectors.files.following.plan import RotationPlan
from headrace_services.connectors.files.following.vanished import VanishedFiles

IDLE_S = 60.0
"""A file that no longer matches the pattern is presumed finished after this long without a change.
"""
OPEN_MAX = 256
"""How many files a source keeps open."""
_COPYING_S = 10.0


class _UnsettledLog(NamedTuple):
    """A log that has a missing file, or may have a new file."""

    log: str
    known: list[TrackedFile]
    paths: set[str]
    """The files that may belong to the log, and have no offset."""


class FileTracker:
    """Tracks the files of one source. All its methods must run on the same thread."""

    def __init__(
        self, listing: FolderListing, offsets: dict[str, FileOffset], began_ns: int, is_first: bool
    ) -> None:
        """`is_first` says that the rotations that predate the source have not been recorded yet."""
        self._listing = listing
        self._began_ns = began_ns
        self.is_first = is_first
        self.is_settled = False
        """Whether the last scan found out where every file is."""
        self._was_down = True
        """Whether files may have changed unobserved, as they may before the first settled scan."""
        self._matching: FileStats = {}
        self._logs: dict[str, list[TrackedFile]] = {}
        self.vanished = VanishedFiles(
            {key: offset for key, offset in offsets.items() if offset.vanished_ns}
        )
        paths = {offset.path for offset in offsets.values()} | {listing.only_path or ""}
        self.files = {
            key: TrackedFile(key, replace(offset, log=offset.log or _log_of(offset.path, paths)))
            for key, offset in offsets.items()
            if not offset.vanished_ns
        }

    def scan(self) -> tuple[list[TrackedFile], list[Gap]]:
        """Return the files that may have unread data, oldest first, and any gaps."""
        # Sizes are taken before names are listed. So no line is read that a finished copy lacks,
        # unless the copy has been seen and noted.
        for file in self.files.values():
            file.status = self._status_if_unmoved(file)
            file.provisional_sample = (0, 0)
        self._listing.refresh()
        self._matching, rotated_logs = self._listing.matching()
        self._follow_renames()
        unsettled = self._unsettled_logs(rotated_logs)
        if self._reclaim_vanished(unsettled):
            return self.scan()
        plans = self._plans(unsettled)
        self._listing.refresh()
        gaps = []
        self.is_settled = True
        for plan in plans:
            if plan.is_ready and plan.still_holds():
                for key in plan.lost_keys:
                    self.vanished.add(self.files[key])
                plan.apply(self.files)
                gaps += plan.gaps
                continue
            self.is_settled = False
            for file in plan.known:
                file.status = None
        if self.is_settled:
            self.is_first = self._was_down = False
        self._release_idle()
        self.vanished.expire()
        return self._due(), gaps

    def generations(self, log: str) -> list[TrackedFile]:
        """Return the files of a log that are not skipped, oldest first."""
        return self._logs.get(log, [])

    def close(self) -> None:
        for file in self.files.values():
            file.close()

    def _status_if_unmoved(self, file: TrackedFile) -> os.stat_result | None:
        """Return a file's status if it is still at its path and has only been appended to."""
        offset = file.offset
        status = regular_files([offset.path]).get(offset.path)
        if offset.is_unlisted or not status or status.st_ino != offset.inode:
            return None
        if file.status and version(file.status) == version(status):
            return status
        try:
            with file.opened() as content:
                if not offset.matches_sample(content.handle):
                    return None
                has_grown = status.st_size > offset.size + offset.unread
                if offset.checked and not has_grown and status.st_mtime_ns != offset.modified_ns:
                    return status if content.codec or offset.is_start_of(content) else None
        except FileNotFoundError:
            return None
        except OSError:
            pass  # Reading it will say what is wrong.
        return status

    def _follow_renames(self) -> None:
        """Find missing files by their inodes, and update their paths."""
        missing = [file for file in self.files.values() if not file.status]
        if not missing:
            return
        taken = self._taken_inodes()
        by_inode = {status.st_ino: path for path, status in self._matching.items()}
        for file in missing:
            offset = file.offset
            if offset.inode in taken:
                continue
            paths = self._listing.with_inode(offset.log, offset.inode)
            if offset.inode in by_inode:
                paths = {by_inode[offset.inode]}
            if not offset.is_unlisted:
                paths.discard(offset.path)
            for path, status in regular_files(paths).items():
                if status.st_ino == offset.inode and self._is_renamed(file, path, status):
                    file.offset = self._renamed(offset, path)
                    file.status = status
                    taken.add(offset.inode)

    def _renamed(self, offset: FileOffset, path: str) -> FileOffset:
        offset = replace(offset, path=path, is_unlisted=False)
        if (
            path == offset.log
            or path not in self._matching
            or path in self._listing.rotations(offset.log)
        ):
            return offset
        # It is no rotation but a file in its own right, such as an upload under its final name.
        return replace(offset, log=_log_of(path, set()), has_grown=False)

    def _is_renamed(self, file: TrackedFile, path: str, status: os.stat_result) -> bool:
        """Return whether the file at `path`, which has a missing file's inode, is that file.

        A new file may get the inode of a deleted file, unless the deleted file is still open.
        """
        offset = file.offset
        with suppress(OSError), opened(path, status) as content:
            if not offset.matches_sample(content.handle):
                return False
            if file.handle is not None or status.st_mtime_ns == offset.modified_ns:
                return True
            if not offset.size and offset.modified_ns:
                return not self._was_down or path == f"{offset.log}.tmp"
            is_like_a_log = (
                offset.has_grown
                or not offset.modified_ns
                or path in self._listing.rotations(offset.log)
                or offset.path in self._matching
            )
            return is_like_a_log and (bool(content.codec) or offset.is_start_of(content))
        return False

    def _unsettled_logs(self, rotated_logs: set[str]) -> list[_UnsettledLog]:
        """Return the logs that need a plan."""
        known = defaultdict(list)
        for file in self.files.values():
            known[file.offset.log].append(file)
        taken = self._taken_inodes()
        logs = {*known, *self._matching, self._listing.only_path or ""}
        new = defaultdict(list)
        for path, status in self._matching.items():
            if status.st_ino not in taken:
                new[_log_of(path, logs)].append(path)
        for path in sorted(rotated_logs - known.keys()):
            new.setdefault(path if self._listing.only_path else _log_of(path, logs), [])
        placed = {file.offset.path for file in self.files.values() if file.status}
        # Logs that miss a file come first, as they may claim any file that looks new.
        missing = [log for log, files in known.items() if not all(file.status for file in files)]
        unsettled = []
        for log in dict.fromkeys([*missing, *known, *new]):
            files = known.get(log, [])
            paths = {*new.get(log, ()), *self._listing.rotations(log)} - placed
            if paths or any(not file.status or _is_growing_copy(file) for file in files):
                unsettled.append(_UnsettledLog(log, files, paths))
        return unsettled

    def _taken_inodes(self) -> set[int]:
        return {file.status.st_ino for file in self.files.values() if file.status}

    def _reclaim_vanished(self, unsettled: list[_UnsettledLog]) -> bool:
        """Track again the vanished files that have returned, as after downtime. Return whether any
        has.
        """
        files = [file for log, _, paths in unsettled for file in self.vanished.reclaim(log, paths)]
        for file in files:
            self.files[file.key] = file
            self._was_down = True
        return bool(files)

    def _plans(self, unsettled: list[_UnsettledLog]) -> list[RotationPlan]:
        stems = _by_stem(self.files) if unsettled else {}
        scan = ScanContext(
            self._listing,
            self._matching,
            self._taken_inodes(),
            self._began_ns,
            self.is_first,
            self._was_down,
        )
        return [
            RotationPlan(log, files, paths, scan)
            for log, files, paths in unsettled
            if files or not self._may_be_copying(log, stems)
        ]

    def _may_be_copying(self, path: str, stems: dict[str, list[TrackedFile]]) -> bool:
        """Return whether a fresh file, of any name, may be the copy of a log that will be
        truncated.
        """
        status = self._matching.get(path)
        if not status or not status.st_size or quiet_s(status) > _COPYING_S:
            return False
        for length in range(path.rfind("/") + 2, len(path)):
            for other in stems.get(path[:length], ()):
                with suppress(OSError), opened(path, status) as copy, other.opened() as original:
                    if not (copy.codec or original.codec) and copy.is_prefix_of(original):
                        return True
        return False

    def _release_idle(self) -> None:
        """Close idle files, forget those that need no offset, and index the rest by log."""
        handles_left = OPEN_MAX
        self._logs = defaultdict(list)
        for file in list(self.files.values()):
            offset = file.offset
            is_idle = bool(
                file.status
                and (offset.is_skipped or file.finished_version == version(file.status))
                and untouched_s(file.status) > IDLE_S
            )
            if is_idle and not self._is_of_interest(file):
                self.files.pop(file.key).close()
                continue
            if is_idle and not offset.is_idle:
                file.offset = replace(offset, is_idle=True)
            if not offset.is_skipped:
                self._logs[offset.log].append(file)
            if file.handle is not None:
                handles_left -= 1
                is_live_log = file.is_current and offset.has_grown
                if (is_idle and not is_live_log) or (
                    handles_left < 0 and not (offset.is_unlisted and offset.unread)
                ):
                    file.close()
        for files in self._logs.values():
            files.sort(key=lambda file: (file.is_current, file.offset.generation))

    def _is_of_interest(self, file: TrackedFile) -> bool:
        """Return whether a file would be mistaken for a new file if its offset were dropped."""
        offset = file.offset
        if offset.is_unlisted:
            return True  # Only a plan may drop it.
        return offset.path in self._matching or offset.path in self._listing.rotations(offset.log)

    def _due(self) -> list[TrackedFile]:
        """Return the files to read: logs by modification time, and each log's files by generation."""
        due = []
        for files in self._logs.values():
            found = [(file, file.status) for file in files if file.status]
            pending = [
                (file, status) for file, status in found if file.finished_version != version(status)
            ]
            if pending:
                first, status = pending[0]
                due.append((status.st_mtime_ns, first.offset.log, [file for file, _ in pending]))
        return [file for _, _, files in sorted(due, key=lambda log: log[:2]) for file in files]


def _log_of(path: str, logs: set[str]) -> str:
    """Return the log that a file is a rotation of, or else the file's own path."""
    parent, own = os.path.split(path)
    name = names.parse(own)
    log = str(Path(parent, name.log))
    if log in logs or not name.is_ambiguous:
        return log
    plain = str(Path(parent, name.plain))
    return plain if plain in logs else path


def _by_stem(files: dict[str, TrackedFile]) -> dict[str, list[TrackedFile]]:
    """Index the live logs that are open by their paths, up to the first dot of the name."""
    found = defaultdict(list)
    for file in files.values():
        if file.is_current and file.handle is not None and file.offset.has_grown:
            found[file.offset.path.removesuffix(file.name) + file.name.partition(".")[0]].append(
                file
            )
    return found


def _is_growing_copy(file: TrackedFile) -> bool:
    offset = file.offset
    return bool(offset.copy_of and file.status and file.status.st_size > offset.size)
