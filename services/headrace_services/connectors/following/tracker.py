"""Works out, at each scan, where every known file is now, and which files are new.

A log is a path that is written to, and its generations are the files that have had that path.
A file is known by the content that has been read of it, not by its name. A scan has three steps.

1. A file that is still at its path, or has been renamed, is found by its inode.
2. A file that has been truncated or deleted hands its mark to the copy or the archive that begins
   with what was read. With no such file, lines may be missing, and that is a gap.
3. A file that no mark claims is new, unless it is a copy of a known one, predates the source, or
   had vanished and is back.

Rotation goes on while a scan looks. So steps 2 and 3 only make a plan for each log, which is
applied if the log's files still have the same names afterwards, and otherwise made again.
"""

import os
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from headrace_services.connectors.following import names
from headrace_services.connectors.following.listing import FolderListing, Found, regular_files
from headrace_services.connectors.following.marks import (
    File,
    Gap,
    Mark,
    opened,
    quiet_s,
    untouched_s,
    version,
)
from headrace_services.connectors.following.plan import RotationPlan, ScanContext
from headrace_services.connectors.following.vanished import VanishedFiles

IDLE_S = 60.0
"""After this long without a change, a file that has left the pattern gets no more lines."""
OPEN_MAX = 256
_COPYING_S = 10.0


class _UnsettledLog(NamedTuple):
    """A log that misses a file, or may have a new one."""

    log: str
    known: list[File]
    paths: set[str]
    """The files that may be its own, and have no mark."""


class Tracker:
    """The files of one source. All of its methods run on one thread."""

    def __init__(
        self, listing: FolderListing, marks: dict[str, Mark], began_ns: int, is_first: bool
    ) -> None:
        """`is_first`: the rotations that lie in these folders have not been noted yet."""
        self._listing = listing
        self._began_ns = began_ns
        self.is_first = is_first
        self.is_settled = False
        self._was_down = True
        self._matching: Found = {}
        self._logs: dict[str, list[File]] = {}
        self.vanished = VanishedFiles(
            {key: mark for key, mark in marks.items() if mark.vanished_ns}
        )
        paths = {mark.path for mark in marks.values()} | {listing.only_path or ""}
        self.files = {
            key: File(key, replace(mark, log=mark.log or _log_of(mark.path, paths)))
            for key, mark in marks.items()
            if not mark.vanished_ns
        }

    def scan(self) -> tuple[list[File], list[Gap]]:
        """Give the files that may have more to read, oldest first, and what may have been lost."""
        # Sizes are taken before names are listed. So no line is read that a finished copy lacks,
        # unless the copy has been seen and noted.
        for file in self.files.values():
            file.status = self._status_in_place(file)
            file.provisional_sample = (0, 0)
        self._listing.refresh()
        self._matching, rotated_logs = self._listing.matching()
        self._follow_renames()
        unsettled = self._unsettled_logs(rotated_logs)
        if self._take_back(unsettled):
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
        self._tidy()
        self.vanished.expire()
        return self._due(), gaps

    def generations(self, log: str) -> list[File]:
        """The files of a log that are read, oldest first."""
        return self._logs.get(log, [])

    def close(self) -> None:
        for file in self.files.values():
            file.close()

    def _status_in_place(self, file: File) -> os.stat_result | None:
        mark = file.mark
        status = regular_files([mark.path]).get(mark.path)
        if mark.is_unlisted or not status or status.st_ino != mark.inode:
            return None
        if file.status and version(file.status) == version(status):
            return status
        try:
            with file.opened() as content:
                if not mark.fits(content.handle):
                    return None
                has_grown = status.st_size > mark.size + mark.unread
                if mark.checked and not has_grown and status.st_mtime_ns != mark.modified_ns:
                    return status if content.codec or mark.is_start_of(content) else None
        except FileNotFoundError:
            return None
        except OSError:
            pass  # Reading it will say what is wrong.
        return status

    def _follow_renames(self) -> None:
        missing = [file for file in self.files.values() if not file.status]
        if not missing:
            return
        taken = self._taken_inodes()
        by_inode = {status.st_ino: path for path, status in self._matching.items()}
        for file in missing:
            mark = file.mark
            if mark.inode in taken:
                continue
            paths = self._listing.with_inode(mark.log, mark.inode)
            if mark.inode in by_inode:
                paths = {by_inode[mark.inode]}
            if not mark.is_unlisted:
                paths.discard(mark.path)
            for path, status in regular_files(paths).items():
                if status.st_ino == mark.inode and self._is_renamed(file, path, status):
                    file.mark = self._renamed(mark, path)
                    file.status = status
                    taken.add(mark.inode)

    def _renamed(self, mark: Mark, path: str) -> Mark:
        mark = replace(mark, path=path, is_unlisted=False)
        if (
            path == mark.log
            or path not in self._matching
            or path in self._listing.rotations(mark.log)
        ):
            return mark
        # It is no rotation but a file in its own right, such as an upload under its final name.
        return replace(mark, log=_log_of(path, set()), has_grown=False)

    def _is_renamed(self, file: File, path: str, status: os.stat_result) -> bool:
        """A new file may get the inode of a deleted one, unless that one is still open."""
        mark = file.mark
        with suppress(OSError), opened(path, status) as content:
            if not mark.fits(content.handle):
                return False
            if file.handle is not None or status.st_mtime_ns == mark.modified_ns:
                return True
            if not mark.size and mark.modified_ns:
                return not self._was_down or path == f"{mark.log}.tmp"
            is_like_a_log = (
                mark.has_grown
                or not mark.modified_ns
                or path in self._listing.rotations(mark.log)
                or mark.path in self._matching
            )
            return is_like_a_log and (bool(content.codec) or mark.is_start_of(content))
        return False

    def _unsettled_logs(self, rotated_logs: set[str]) -> list[_UnsettledLog]:
        known = defaultdict(list)
        for file in self.files.values():
            known[file.mark.log].append(file)
        taken = self._taken_inodes()
        logs = {*known, *self._matching, self._listing.only_path or ""}
        new = defaultdict(list)
        for path, status in self._matching.items():
            if status.st_ino not in taken:
                new[_log_of(path, logs)].append(path)
        for path in sorted(rotated_logs - known.keys()):
            new.setdefault(path if self._listing.only_path else _log_of(path, logs), [])
        placed = {file.mark.path for file in self.files.values() if file.status}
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

    def _take_back(self, unsettled: list[_UnsettledLog]) -> bool:
        """Give their marks back to files that had vanished. They go on as after downtime."""
        files = [
            file for log, _, paths in unsettled for file in self.vanished.take_back(log, paths)
        ]
        for file in files:
            self.files[file.key] = file
            self._was_down = True
        return bool(files)

    def _plans(self, unsettled: list[_UnsettledLog]) -> list[RotationPlan]:
        stems = _by_stem(self.files) if unsettled else {}
        circumstances = ScanContext(
            self._listing,
            self._matching,
            self._taken_inodes(),
            self._began_ns,
            self.is_first,
            self._was_down,
        )
        return [
            RotationPlan(log, files, paths, circumstances)
            for log, files, paths in unsettled
            if files or not self._may_be_copying(log, stems)
        ]

    def _may_be_copying(self, path: str, stems: dict[str, list[File]]) -> bool:
        """Whether a fresh file may be a copy of a log, under any name, that is about to be truncated."""
        status = self._matching.get(path)
        if not status or not status.st_size or quiet_s(status) > _COPYING_S:
            return False
        for length in range(path.rfind("/") + 2, len(path)):
            for other in stems.get(path[:length], ()):
                with suppress(OSError), opened(path, status) as copy, other.opened() as original:
                    if not (copy.codec or original.codec) and copy.is_prefix_of(original):
                        return True
        return False

    def _tidy(self) -> None:
        """Close the files that will hardly change, and forget those that are of no more interest."""
        room = OPEN_MAX
        self._logs = defaultdict(list)
        for file in list(self.files.values()):
            mark = file.mark
            is_idle = bool(
                file.status
                and (mark.is_skipped or file.done_with == version(file.status))
                and untouched_s(file.status) > IDLE_S
            )
            if is_idle and not self._is_of_interest(file):
                self.files.pop(file.key).close()
                continue
            if is_idle and not mark.is_idle:
                file.mark = replace(mark, is_idle=True)
            if not mark.is_skipped:
                self._logs[mark.log].append(file)
            if file.handle is not None:
                room -= 1
                is_live_log = file.is_current and mark.has_grown
                if (is_idle and not is_live_log) or (
                    room < 0 and not (mark.is_unlisted and mark.unread)
                ):
                    file.close()
        for files in self._logs.values():
            files.sort(key=lambda file: (file.is_current, file.mark.generation))

    def _is_of_interest(self, file: File) -> bool:
        """Whether it would be taken for a new file if its mark were dropped."""
        mark = file.mark
        if mark.is_unlisted:
            return True  # Its plan ends it.
        return mark.path in self._matching or mark.path in self._listing.rotations(mark.log)

    def _due(self) -> list[File]:
        """Logs are in the order of their times, and each one's files in their own."""
        due = []
        for files in self._logs.values():
            found = [(file, file.status) for file in files if file.status]
            pending = [
                (file, status) for file, status in found if file.done_with != version(status)
            ]
            if pending:
                first, status = pending[0]
                due.append((status.st_mtime_ns, first.mark.log, [file for file, _ in pending]))
        return [file for _, _, files in sorted(due, key=lambda log: log[:2]) for file in files]


def _log_of(path: str, logs: set[str]) -> str:
    """The log that a file is a rotation of, or else its own path."""
    home, own = os.path.split(path)
    name = names.parse(own)
    log = str(Path(home, name.log))
    if log in logs or not name.is_ambiguous:
        return log
    plain = str(Path(home, name.plain))
    return plain if plain in logs else path


def _by_stem(files: dict[str, File]) -> dict[str, list[File]]:
    """The open logs, by their paths up to the first dot of the name."""
    found = defaultdict(list)
    for file in files.values():
        if file.is_current and file.handle is not None and file.mark.has_grown:
            found[file.mark.path.removesuffix(file.name) + file.name.partition(".")[0]].append(file)
    return found


def _is_growing_copy(file: File) -> bool:
    mark = file.mark
    return bool(mark.copy_of and file.status and file.status.st_size > mark.size)
