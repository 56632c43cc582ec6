"""Flap damping: fewer messages about an alert that keeps firing and resolving."""

from collections import OrderedDict
from collections.abc import Hashable

from headrace_broker.backoff import Backoff

_UNDAMPED_MESSAGES = 4
_FLAP_DELAY = Backoff(first_s=60.0, max_s=900.0)
_CALM_S = 300.0


class FlapDamper:
    """Slows down the messages about a subject that keeps changing.

    After `_UNDAMPED_MESSAGES` messages about a subject, each next one is delayed for longer. The
    count starts again once the subject has needed no message for `_CALM_S`.
    """

    def __init__(self) -> None:
        self._recent: OrderedDict[Hashable, tuple[int, float]] = OrderedDict()
        """By subject, least recent first: how many messages it has had, and when the next may go."""

    def delay_s(self, subject: Hashable, now: float) -> float:
        """Return how long the next message about a subject must wait."""
        if subject not in self._recent:
            return 0.0
        _, allowed_at = self._recent[subject]
        return max(allowed_at - now, 0.0)

    def count_message(self, subject: Hashable, now: float) -> None:
        count, allowed_at = self._recent.pop(subject, (0, now))
        count = count + 1 if now - allowed_at < _CALM_S else 1
        delay_s = 0.0
        if count >= _UNDAMPED_MESSAGES:
            delay_s = _FLAP_DELAY.delay_s(count - _UNDAMPED_MESSAGES)
        self._recent[subject] = count, now + delay_s
        self._forget_calm_subjects(now)

    def _forget_calm_subjects(self, now: float) -> None:
        while self._recent:
            _, allowed_at = next(iter(self._recent.values()))
            if allowed_at + _CALM_S >= now:
                break
            self._recent.popitem(last=False)
