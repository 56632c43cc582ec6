"""When a call goes unanswered, only other calls can show whether its rows or the service are at fault."""

from collections import deque

from msgspec import Struct

_REMEMBERED = 16


class Trial(Struct, eq=False):
    """The sending of one piece of a batch, over all its attempts."""

    number: int
    since: int
    """Trials from this number on are evidence about it."""
    succeeded: bool = False


class PoisonRowDetector:
    """The latest trials of one stage."""

    def __init__(self) -> None:
        self.count = 0
        self._latest: deque[Trial] = deque(maxlen=_REMEMBERED)

    def begin(self, since: int | None) -> Trial:
        self._latest.append(trial := Trial(self.count, self.count if since is None else since))
        self.count += 1
        return trial

    def dismiss(self, trial: Trial) -> None:
        """Its rows were at fault, so its failure says nothing of the service."""
        if trial in self._latest:
            self._latest.remove(trial)

    def others_succeed(self, trial: Trial) -> bool:
        """Whether the last other piece to go out has succeeded. In an outage it has not."""
        last = next((other for other in reversed(self._latest) if other is not trial), None)
        return last is not None and last.succeeded and last.number >= trial.since
