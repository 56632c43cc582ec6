"""The observer pattern: how a lower floor tells the floors above that something has happened."""

from collections.abc import Callable


class Listeners[T]:
    """Callbacks for one kind of event.

    They are called synchronously, in the order in which they were added. So what a listener
    stores commits in the same transaction as the change that it was told of.
    """

    def __init__(self) -> None:
        self._callbacks: list[Callable[[T], object]] = []

    def add(self, callback: Callable[[T], object]) -> None:
        self._callbacks.append(callback)

    def notify(self, event: T) -> None:
        for callback in self._callbacks:
            callback(event)
