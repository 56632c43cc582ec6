"""Plans the changes to the offsets of one log whose files have been rotated, removed or added.

A plan works on a draft of the log's files (`draft.py`). It first finds what has become of each missing
file (`missing.py`), and then decides which unknown files are to be read (`unknown.py`). Last, it
orders the unread files, and reports gaps for the lost files (`losses.py`). Rotation may continue
meanwhile, so the tracker applies a plan only if the plan `is_ready` and `still_holds`.
"""

from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from headrace_services.connectors.files.following.content import sample
from headrace_services.connectors.files.following.draft import LogDraft, ScanContext
from headrace_services.connectors.files.following.listing import regular_files
from headrace_services.connectors.files.following.losses import LossCheck
from headrace_services.connectors.files.following.missing import MissingFiles
from headrace_services.connectors.files.following.offsets import Gap, TrackedFile
from headrace_services.connectors.files.following.symlinks import targets_between
from headrace_services.connectors.files.following.unknown import UnknownFiles


class RotationPlan:
    """The changes to one log's offsets. No offset changes until `apply` is called."""

    def __init__(
        self, log: str, known: list[TrackedFile], paths: set[str], scan: ScanContext
    ) -> None:
        """`paths` are the files that may belong to the log, and have no offset."""
        self._log = log
        self._scan = scan
        self.known = known
        self.gaps: list[Gap] = []
        self.lost_keys: list[str] = []
        self._previous = max(
            (file for file in known if not file.offset.is_skipped),
            key=lambda file: file.offset.generation,
            default=None,
        )
        self._missing = [file for file in known if not file.status]
        self._inodes = self._list_inodes()
        self._missing_inode_paths = self._find_missing_inodes()
        link_targets = self._passed_link_targets()
        found = regular_files(paths | self._inodes.keys() | link_targets)
        self._draft = draft = LogDraft(log, known, self._inodes, found, scan)
        claimed = [status.st_ino for status in draft.unknown.values()]
        try:
            self._decide(link_targets)
        except FileNotFoundError:
            draft.is_ready = False
        self.is_ready = draft.is_ready
        """False if some file is changing, so that the plan must not be applied."""
        if self.is_ready:
            claimed = [file.offset.inode for file in draft.files.values()]
        scan.taken.update(claimed)

    def still_holds(self) -> bool:
        """Return whether the log's files still have the names that the plan was made from."""
        return (
            self._list_inodes() == self._inodes
            and self._find_missing_inodes() == self._missing_inode_paths
        )

    def apply(self, files: dict[str, TrackedFile]) -> None:
        """Make the planned changes to the tracker's `files`."""
        for file in self.known:
            if file.key not in self._draft.files:
                files.pop(file.key).close()
        for key, planned in self._draft.files.items():
            file = files.setdefault(key, TrackedFile(key, planned.offset))
            if planned.offset.inode != file.offset.inode:
                file.close()
            file.offset = planned.offset
            file.status = planned.status
            file.missing_since = None
            file.provisional_sample = planned.provisional_sample

    def _list_inodes(self) -> dict[str, int]:
        """Return the inode, by path, of the log and of each file named like its rotation."""
        listing = self._scan.listing
        paths = {self._log, *listing.rotations(self._log)}
        for file in self._missing:
            paths |= listing.rotations(file.offset.path)
        return {path: status.st_ino for path, status in regular_files(paths).items()}

    def _find_missing_inodes(self) -> list[set[str]]:
        """Return for each missing file the nearby paths that have its inode."""
        listing = self._scan.listing
        return [listing.with_inode(self._log, file.offset.inode) for file in self._missing]

    def _passed_link_targets(self) -> set[str]:
        """If the log is a symbolic link that has moved, return the targets that it passed.

        Records a gap if the link moved during downtime and those targets cannot be worked out.
        """
        previous = self._previous
        link = Path(self._log)
        if not (previous and previous.status and link.is_symlink()) or previous.is_current:
            return set()
        if previous.offset.is_unlisted or self._inodes.get(self._log) in self._scan.taken:
            return set()
        target = str(link.resolve())
        paths = targets_between(str(Path(previous.offset.path).resolve()), target)
        if paths is None and self._scan.was_down and self._log in self._inodes:
            description = (
                f"the link {link} moved from {previous.offset.path} to {target} while Headrace was "
                "down, and any file that it pointed to in between has not been read"
            )
            self.gaps.append(previous.gap(description))
        listed = {*self._inodes.values(), *(s.st_ino for s in self._scan.matching.values())}
        return {
            path
            for path, status in regular_files(paths or ()).items()
            if status.st_ino not in listed and status.st_mtime_ns >= previous.offset.modified_ns
        }

    def _decide(self, link_targets: set[str]) -> None:
        for file in self.known:
            if file.status and not file.offset.is_unlisted:
                path = file.offset.path
                if Path(path).stat().st_ino != file.offset.inode:
                    raise FileNotFoundError(path)  # It has been renamed since the scan began.
        lost = MissingFiles(self._draft).resolve()
        UnknownFiles(self._draft, self._previous, link_targets).resolve()
        self._number_unread()
        self._account_for(lost)
        self._sample_unread_log()

    def _number_unread(self) -> None:
        """Give the files that are yet to be read the highest generations, oldest first."""
        files = [file for file in self._draft.files.values() if not file.offset.is_skipped]
        generation = max((file.offset.generation for file in files), default=0)
        known = {file.key for file in self.known}
        if all(file.key in known for file in files):
            return
        waiting = [
            (self._draft.age(file.offset.path if file.is_current else file.name, file.status), file)
            for file in files
            if file.status and (file.is_current or not (file.offset.size or file.read_version))
        ]
        for _, file in sorted(waiting, key=lambda pair: pair[0]):
            generation += 1
            file.offset = replace(file.offset, generation=generation)

    def _sample_unread_log(self) -> None:
        """Take a provisional fingerprint of the current file if none of it has been read.

        The file's offset could not show that the file has been truncated and refilled.
        """
        for file in self._draft.files.values():
            if (
                file.status
                and file.is_current
                and not file.offset.size
                and len(self._draft.files) > 1
            ):
                with suppress(PermissionError), file.opened() as content:
                    size = file.status.st_size
                    file.provisional_sample = size, sample(content.handle, size)

    def _account_for(self, lost: list[TrackedFile]) -> None:
        """Record the lost files, and a gap wherever unread lines may have gone with them."""
        known = {file.key for file in self.known}
        self.lost_keys = [file.key for file in lost]
        check = LossCheck(
            self._log,
            is_there=self._log in self._inodes,
            is_only_file=self._log == self._scan.listing.only_path,
            was_down=self._scan.was_down,
        )
        self.gaps += check.gaps(
            lost,
            kept=[file for file in self._draft.files.values() if file.key in known],
            new=[file for file in self._draft.files.values() if file.key not in known],
        )
