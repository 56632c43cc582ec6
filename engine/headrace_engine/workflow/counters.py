"""The counters of one step, over the whole of a run."""

from msgspec import Struct


class RowCounts(Struct, omit_defaults=True):
    """What has become of the rows of one stage.

    Once nothing is in flight, entered + added = passed + removed + dead.
    """

    entered: int = 0
    added: int = 0
    passed: int = 0
    removed: int = 0
    dead: int = 0
    emitted: int = 0
    """How many events the stage has produced itself, such as alerts."""
    streak: int = 0
    """How many of the latest rows have failed in a row."""
    absent: list[str] | None = None
    """The columns that the stage names and that no row has had."""
    too_old: int = 0
    from_future: int = 0
    """These two count the passed rows that an alert has left out because of their time."""

    def add(self, later: RowCounts) -> None:
        """Add the counts of a later batch to these."""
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
    """How often a step has called, failed and recovered. A stage also counts its rows."""

    calls: int = 0
    failures: int = 0
    retries: int = 0
    failovers: int = 0
    alternatives: int = 0
    skips: int = 0
    reused: int = 0
    finished: bool = False
    """Set for a step in a loop or a workflow, whose done mark is dropped when that ends."""
    rows: RowCounts | None = None
