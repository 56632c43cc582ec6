"""What an algorithm is made of. A package adds one in the entry-point group `headrace.models`."""

from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple, Self

from msgspec import Struct


class Point(NamedTuple):
    values: list[float]
    """Those of `of`. All are finite."""
    time_s: float | None
    """Since 1970, if the stage has a `time`."""
    target: Any
    """The JSON value of the stage's `target`, if any."""


class Model(Struct):
    """Its fields are all its state, and are stored as MessagePack."""

    takes_several: ClassVar[bool] = False
    """Whether `of` may name more than one column."""
    needs_target: ClassVar[bool] = False

    @classmethod
    def new(cls, clusters: int) -> Self:
        return cls()

    def take(self, points: Sequence[Point]) -> list[Any]:
        """A JSON value for each. The same points must give the same, however they are cut up."""
        return [self.take_one(point) for point in points]

    def take_one(self, point: Point) -> Any:
        raise NotImplementedError
