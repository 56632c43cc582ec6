"""Decides whether a file that is gone may have had unread lines, or was simply cleaned up."""

from typing import NamedTuple

from headrace_services.connectors.files.following.listing import FolderListing
from headrace_services.connectors.files.following.offsets import FileOffset, Gap, TrackedFile

_OLDDIR_HINT = "if it is rotated to another folder, name that in the connector's options.olddir"
_NAMED_MAX = 5


class LossCheck(NamedTuple):
    """The facts about a log that decide whether its lost files are gaps."""

    log: str
    is_there: bool
    """Whether some file is at the log's path."""
    is_only_file: bool
    """Whether the source names this log and no other file."""
    was_down: bool

    def gaps(
        self, lost: list[TrackedFile], kept: list[TrackedFile], new: list[TrackedFile]
    ) -> list[Gap]:
        """Return the gaps, given the files that a plan has lost, kept and newly found."""
        rotations = [file for file in new if not (file.is_current or file.offset.is_skipped)]
        gaps = []
        for file in lost:
            may_be_among_rotations = rotations and not file.offset.size
            if file.offset.is_skipped or may_be_among_rotations:
                continue
            if reason := self._reason(file):
                gaps.append(file.gap(reason))
        if gaps or not (self.was_down and rotations and (self.is_there or self.is_only_file)):
            return gaps
        # With nothing read of the current file, only an older one can show that none is missing.
        expired = [file for file in lost if file.offset.size]
        if not expired or any(file.offset.size for file in kept):
            return []
        reason = (
            f"{self.log} was rotated while Headrace was down, and every rotation that it knew is "
            f"gone; so are any others from before {rotations[0].name}"
        )
        return [expired[-1].gap(reason)]

    def _reason(self, file: TrackedFile) -> str:
        """Describe what may have been lost with a file, or return "" if there is no sign of a loss."""
        offset = file.offset
        is_replaced = file.is_current and self.is_there
        fate = "has been truncated or replaced" if is_replaced else "is gone"
        description = (
            f"{offset.path} {fate}, and no copy of it was found; "
            f"it had been read up to byte {offset.size:,}"
        )
        if offset.unread:
            return f"{description}, and had at least {offset.unread:,} more"
        if offset.is_whole or not file.is_current:
            return ""
        if self.was_down:
            is_log = is_replaced or self.is_only_file or (offset.has_grown and not offset.is_idle)
        else:
            is_log = is_replaced and offset.has_grown
        return f"{description}, and any later lines are lost; {_OLDDIR_HINT}" if is_log else ""


def missed_by_restore(
    listing: FolderListing, began_ns: int, offsets: list[FileOffset], gone: list[FileOffset]
) -> str:
    """Describe what a store that was restored with these offsets may have missed.

    Returns "" if everything since the backup can be read again.
    """
    if any(
        offset.path == listing.only_path and offset.size and not offset.is_whole
        for offset in offsets
    ):
        return ""  # One log is followed on from its offset, and `LossCheck` knows if that fails.
    gone = [offset for offset in gone if not offset.is_skipped]
    before_backup_ns = max([began_ns, *(offset.modified_ns for offset in offsets)])
    if not gone and not listing.has_changed_since(before_backup_ns):
        return ""
    description = (
        "this store was restored from a backup, and a file that came after that was made, and has "
        "been removed since, cannot be read again"
    )
    for offset in gone[:_NAMED_MAX]:
        description += f"; {offset.path} is gone, with any lines after byte {offset.size:,}"
    if len(gone) > _NAMED_MAX:
        description += f"; so are {len(gone) - _NAMED_MAX:,} more files"
    return description
