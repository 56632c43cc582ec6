"""Tells rows that hang a service (poison rows) from an outage of that service.

One unanswered call looks the same in both cases. Only other calls can show the difference: if they
succeed meanwhile, the service is up, and the rows are at fault. The same goes for rows that
make a service answer with an error.
"""

from collections import deque

from msgspec import Struct

_REMEMBERED = 16
ROW_RETRIES_PER_SUCCESS = 30
ROW_RETRIES_MAX = 300


class Delivery(Struct, eq=False):
    """The sending of one piece of a batch, over all its attempts."""

    number: int
    evidence_from: int
    """Only deliveries from this number on are recent enough to be evidence about this one."""
    succeeded: bool = False


class PoisonRowDetector:
    """Remembers how the latest deliveries of one stage went."""

    def __init__(self) -> None:
        self.count = 0
        """How many deliveries have begun, which is the number of the next."""
        self._latest: deque[Delivery] = deque(maxlen=_REMEMBERED)

    def begin(self, evidence_from: int | None) -> Delivery:
        """Record a new delivery. By default only later deliveries are evidence about it."""
        delivery = Delivery(self.count, self.count if evidence_from is None else evidence_from)
        self._latest.append(delivery)
        self.count += 1
        return delivery

    def dismiss(self, delivery: Delivery) -> None:
        """Forget a delivery whose rows were at fault, as its failure says nothing of the service."""
        if delivery in self._latest:
            self._latest.remove(delivery)

    def others_succeed(self, delivery: Delivery) -> bool:
        """Whether the latest other delivery is recent and has succeeded. In an outage it has not."""
        last = next((other for other in reversed(self._latest) if other is not delivery), None)
        return last is not None and last.succeeded and last.number >= delivery.evidence_from


class RowRetryBudget:
    """A stage's own budget for retrying calls that its service has answered with an error.

    While the stage's other calls succeed, such errors are the rows' fault. Retrying them from the
    service's retry budget would be slow, and would leave nothing for its other callers. Only
    successes fill this budget, so in an outage it runs out and the service's applies.
    """

    def __init__(self) -> None:
        self._left = 0

    def record_success(self) -> None:
        self._left = min(self._left + ROW_RETRIES_PER_SUCCESS, ROW_RETRIES_MAX)

    def take(self) -> bool:
        """Pay for one retry, if that is possible."""
        if not self._left:
            return False
        self._left -= 1
        return True
