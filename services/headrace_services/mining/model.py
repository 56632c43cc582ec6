"""The interface of a `<mine>` algorithm. A package adds one in the entry-point group `headrace.models`."""

from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple, Self

from msgspec import Struct


class Point(NamedTuple):
    """What a model is shown of one row."""

    values: list[float]
    """The values of the columns that the stage's `of` names. All are finite."""
    time_s: float | None
    """The event time in seconds since 1970, if the stage has a `time`."""
    target: Any
    """The JSON value of the stage's `target`, if any."""


class Model(Struct):
    """An online model for one key. Its fields are all its state, and are stored as MessagePack."""

    takes_several: ClassVar[bool] = False
    """Whether `of` may name more than one column."""
    needs_target: ClassVar[bool] = False

    @classmethod
    def new(cls, clusters: int) -> Self:
        """Return a model that has learnt nothing. `clusters` is the stage's attribute of that name."""
        return cls()

    @property
    def points_learnt(self) -> int:
        """How many points it has learnt from, or 0 if it does not count them."""
        return 0

    def take(self, points: Sequence[Point]) -> list[Any]:
        """Answer for each point in turn with a JSON value, and then learn from that point.

        The answers must not depend on how the points are divided among calls.
        """
        return [self.take_one(point) for point in points]

    def take_one(self, point: Point) -> Any:
        """Answer for one point, and then learn from it. A subclass defines this or `take`."""
        raise NotImplementedError
