"""Tells rows that hang a service (poison rows) from an outage of that service.

One unanswered call looks the same in both cases. Only other calls can show the difference: if they
succeed meanwhile, the service is up, and the rows are at fault.
"""

from collections import deque

from msgspec import Struct

_REMEMBERED = 16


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
