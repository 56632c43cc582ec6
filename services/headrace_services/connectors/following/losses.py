"""Tells the files that may have taken lines with them from those that were simply cleared away."""

from typing import NamedTuple

from headrace_services.connectors.following.listing import FolderListing
from headrace_services.connectors.following.marks import File, Gap, Mark

_OLDDIR_HINT = "if it is rotated to another folder, name that in the connector's options.olddir"
_NAMED_MAX = 5


class Losses(NamedTuple):
    """What is known of a log that has lost files."""

    log: str
    is_there: bool
    """Some file is at the log's path."""
    is_only_file: bool
    """The source names this log and no other file."""
    was_down: bool

    def gaps(self, lost: list[File], kept: list[File], new: list[File]) -> list[Gap]:
        rotations = [file for file in new if not (file.is_current or file.mark.is_skipped)]
        gaps = []
        for file in lost:
            may_be_among_rotations = rotations and not file.mark.size
            if file.mark.is_skipped or may_be_among_rotations:
                continue
            if reason := self._reason(file):
                gaps.append(file.gap(reason))
        if gaps or not (self.was_down and rotations and (self.is_there or self.is_only_file)):
            return gaps
        # With nothing read of the current file, only an older one can show that none is missing.
        expired = [file for file in lost if file.mark.size]
        if not expired or any(file.mark.size for file in kept):
            return []
        reason = (
            f"{self.log} was rotated while Headrace was down, and every rotation that it knew is "
            f"gone; so are any others from before {rotations[0].name}"
        )
        return [expired[-1].gap(reason)]

    def _reason(self, file: File) -> str:
        """What may have been lost with a file. Nothing, if there is no sign of a loss."""
        mark = file.mark
        is_replaced = file.is_current and self.is_there
        fate = "has been truncated or replaced" if is_replaced else "is gone"
        known = (
            f"{mark.path} {fate}, and no copy of it was found; "
            f"it had been read up to byte {mark.size:,}"
        )
        if mark.unread:
            return f"{known}, and had at least {mark.unread:,} more"
        if mark.is_whole or not file.is_current:
            return ""
        if self.was_down:
            is_log = is_replaced or self.is_only_file or (mark.has_grown and not mark.is_idle)
        else:
            is_log = is_replaced and mark.has_grown
        return f"{known}, and any later lines are lost; {_OLDDIR_HINT}" if is_log else ""


def missed_by_restore(
    listing: FolderListing, began_ns: int, marks: list[Mark], gone: list[Mark]
) -> str:
    """What a store that was restored with these marks may lack. Nothing, if it can read all again."""
    if any(mark.path == listing.only_path and mark.size and not mark.is_whole for mark in marks):
        return ""  # One log is followed on from its mark, and `Losses` knows if that fails.
    gone = [mark for mark in gone if not mark.is_skipped]
    before_backup_ns = max([began_ns, *(mark.modified_ns for mark in marks)])
    if not gone and not listing.has_changed_since(before_backup_ns):
        return ""
    known = (
        "this store was restored from a backup, and a file that came after that was made, and has "
        "been removed since, cannot be read again"
    )
    for mark in gone[:_NAMED_MAX]:
        known += f"; {mark.path} is gone, with any lines after byte {mark.size:,}"
    if len(gone) > _NAMED_MAX:
        known += f"; so are {len(gone) - _NAMED_MAX:,} more files"
    return known
