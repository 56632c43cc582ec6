"""What has happened at one step, over the whole of a run."""

from msgspec import Struct


class RowCounts(Struct, omit_defaults=True):
    """For each stage: entered + added = passed + removed + dead, once nothing is in flight."""

    entered: int = 0
    added: int = 0
    passed: int = 0
    removed: int = 0
    dead: int = 0
    emitted: int = 0
    """Events of the stage's own making, such as alerts."""
    streak: int = 0
    """How many of the latest rows have failed in a row."""
    absent: list[str] | None = None
    """The columns that the stage names and that no row has had."""
    too_old: int = 0
    from_future: int = 0
    """Of those passed: the rows that an alert has left out for their time."""

    def add(self, later: "RowCounts") -> None:
        self.entered += later.entered
        self.added += later.added
        self.passed += later.passed
        self.removed += later.removed
        self.dead += later.dead
        self.emitted += later.emitted
        self.too_old += later.too_old
        self.from_future += later.from_future
        if later.entered:
            self.streak = later.streak
        if later.absent is not None:
            self.absent = [
                name for name in later.absent if self.absent is None or name in self.absent
            ]


class Counters(Struct, omit_defaults=True):
    calls: int = 0
    failures: int = 0
    retries: int = 0
    failovers: int = 0
    alternatives: int = 0
    skips: int = 0
    reused: int = 0
    finished: bool = False
    """Set for a step in a loop or a workflow, whose own mark goes when that ends."""
    rows: RowCounts | None = None
