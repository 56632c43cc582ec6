"""Tells the files that may have taken lines with them from those that were simply cleared away."""

from typing import NamedTuple

from headrace_services.connectors.following.marks import File, Gap

_OLDDIR_HINT = "if it is rotated to another folder, name that in the connector's options.olddir"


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
