"""What the manual says that a server must hold, given the commands that it has acknowledged."""

import math
from collections import Counter
from dataclasses import dataclass, field

from support.operations.documents import RETAINED, Version


def _for_ever():
    return dict.fromkeys(RETAINED, math.inf)


@dataclass
class Model:
    """The expected state of one store. A backup copies the model, and a restore brings that back."""

    applied: dict[str, Version] = field(default_factory=dict)
    declared: dict[str, Version] = field(default_factory=dict)
    """By document, the version that was last applied or submitted."""
    retention_s: dict[str, float] = field(default_factory=_for_ever)
    shortest_s: dict[str, float] = field(default_factory=_for_ever)
    """By stream, the shortest retention that may have been in force since the last check."""
    expired: Counter[str] = field(default_factory=Counter)
    """By stream, how many events had expired at the last check."""
    labels: list[tuple[int, float]] = field(default_factory=list)
    """For each event of `labels`, the line that it is for and when it was published."""
    sizes: list[int] = field(default_factory=list)
    """The size that each event of `sizes` asks for."""
    side_runs: dict[str, str] = field(default_factory=dict)
    """By stream, the run that was last submitted of the unnamed document with its source."""
    may_skip_lines: bool = False
    """Whether a feed with start="oldest" was cancelled, so that lines could expire unread."""

    def shortened_by(self, version):
        """Return the streams that a command must name in `shorten` to bring this version."""
        return {
            stream
            for stream, span_s in version.retain_s.items()
            if span_s < self.retention_s[stream]
        }

    def is_in_force(self, version):
        """Return whether applying this version would make no difference."""
        return (
            self.applied.get(version.name) == version
            and self.declared.get(version.name) == version
            and version.retain_s.items() <= self.retention_s.items()
        )

    def permit(self, version):
        """Note that a version may be in force from now on, though no answer has come yet."""
        for stream, span_s in version.retain_s.items():
            self.shortest_s[stream] = min(self.shortest_s[stream], span_s)

    def declare(self, version):
        """Note that a version has been applied or submitted."""
        earlier = self.declared.get(version.name)
        self.declared[version.name] = version
        self.retention_s |= version.retain_s
        if earlier is None:
            return
        for stream in earlier.retain_s.keys() - version.retain_s.keys():
            still_given = [other.retain_s.get(stream) for other in self.declared.values()]
            if self.retention_s[stream] not in still_given:
                self.retention_s[stream] = math.inf
