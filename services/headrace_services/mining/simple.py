"""The algorithms whose state is a few numbers."""

import math
from typing import Any, Self

from msgspec import Struct, field

from headrace_services.mining.model import Model, Point

_GAINS = ((1, 0, 0), (0.9, 0.7, 0), (0.4, 0.1, 0), (0.05, 0, 0), (0.02, 0, 0.5), (0.3, 0.02, 0.3))
"""Of the level, the trend and the season. The first repeats the last value."""
_DAMPING, _MEMORY = 0.95, 50
_CLASSES_MAX = 1000


class Spread(Struct, array_like=True):
    """Welford's running mean and variance."""

    count: int = 0
    mean: float = 0.0
    squares: float = 0.0

    @property
    def variance(self) -> float:
        return self.squares / (self.count - 1) if self.count > 1 else 0.0

    def add(self, value: float) -> None:
        self.count += 1
        step = value - self.mean
        self.mean += step / self.count
        self.squares += step * (value - self.mean)


def _add(spreads: list[Spread], values: list[float]) -> None:
    spreads += [Spread() for _ in values[len(spreads) :]]
    for spread, value in zip(spreads, values, strict=True):
        spread.add(value)


class Scale(Model):
    """Standard deviations from the mean of the earlier values."""

    seen: Spread = field(default_factory=Spread)

    def take_one(self, point: Point) -> float | None:
        (value,), seen = point.values, self.seen
        answer = (value - seen.mean) / math.sqrt(seen.variance) if seen.variance > 0 else None
        seen.add(value)
        return answer


class Smoother(Struct, array_like=True):
    """Additive Holt-Winters with a damped trend. The season is the hour of the day, in UTC."""

    level: float
    trend: float = 0.0
    miss: float = 0.0
    """Its recent absolute error."""
    hours: dict[int, float] = {}


class Forecast(Model):
    """Several smoothers learn side by side, and the one that has lately missed least answers."""

    smoothers: list[Smoother] = []

    def take_one(self, point: Point) -> float | None:
        (value,) = point.values
        if not self.smoothers:
            self.smoothers = [Smoother(value) for _ in _GAINS]
            return None
        hour, answer, least = int((point.time_s or 0) // 3600 % 24), None, math.inf
        for own, (of_level, of_trend, of_season) in zip(self.smoothers, _GAINS, strict=True):
            own.trend *= _DAMPING
            expected = own.level + own.trend + (season := own.hours.get(hour, 0.0))
            if own.miss < least:
                answer, least = expected, own.miss
            error = value - expected
            own.miss += (abs(error) - own.miss) / _MEMORY
            own.level += own.trend + of_level * error
            own.trend += of_trend * error
            if of_season and point.time_s is not None:
                own.hours[hour] = season + of_season * error
        return answer


class Cluster(Model):
    """Online agglomerative clustering, with each column in units of its own spread.

    A point joins the nearest centre, unless merging two centres costs less by Ward's measure:
    then it takes the number that falls free. So an unlucky start does not last.
    """

    takes_several = True
    wanted: int = 0
    spreads: list[Spread] = []
    centres: list[tuple[int, list[float]]] = []

    @classmethod
    def new(cls, clusters: int) -> Self:
        return cls(clusters)

    def take_one(self, point: Point) -> int:
        _add(self.spreads, point.values)
        centres, new = self.centres, (1, point.values)
        weights = [1 / s.variance if s.variance > 0 else 0.0 for s in self.spreads]

        def cost(a: tuple[int, list[float]], b: tuple[int, list[float]]) -> float:
            apart = sum(w * (x - y) * (x - y) for w, x, y in zip(weights, a[1], b[1], strict=True))
            return apart * a[0] * b[0] / (a[0] + b[0])

        joining, nearest = min(((cost(c, new), i) for i, c in enumerate(centres)), default=(1.0, 0))
        if joining and len(centres) < self.wanted:
            centres.append(new)
            return len(centres) - 1
        pairs = (
            (cost(a, b), i, j) for j, b in enumerate(centres) for i, a in enumerate(centres[:j])
        )
        merging, *pair = min(pairs, default=(math.inf, 0, 0))
        if merging < joining:
            freed, kept = sorted(pair, key=lambda place: centres[place][0])
            centres[kept], centres[freed] = _merged(centres[kept], centres[freed]), new
            return freed
        centres[nearest] = _merged(centres[nearest], new)
        return nearest


def _merged(a: tuple[int, list[float]], b: tuple[int, list[float]]) -> tuple[int, list[float]]:
    count = a[0] + b[0]
    return count, [x + (y - x) * b[0] / count for x, y in zip(a[1], b[1], strict=True)]


class Classify(Model):
    """Gaussian naive Bayes. A row with no target is answered, and teaches nothing."""

    takes_several = needs_target = True
    spreads: list[Spread] = []
    classes: list[tuple[Any, list[Spread]]] = []

    def take_one(self, point: Point) -> Any:
        def likelihood(known: tuple[Any, list[Spread]]) -> float:
            total = math.log(known[1][0].count)
            for own, of_all, value in zip(known[1], self.spreads, point.values, strict=True):
                # As if the class had one more row, as spread as all are: a new class has no variance.
                if (variance := (own.squares + of_all.variance) / own.count) > 0:
                    off = value - own.mean
                    total -= (math.log(variance) + off * off / variance) / 2
            return total

        answer = max(self.classes, key=likelihood)[0] if self.classes else None
        if point.target is not None:
            own = next((own for name, own in self.classes if name == point.target), None)
            if own is None:
                if len(self.classes) == _CLASSES_MAX:
                    raise ValueError(f"the target has over {_CLASSES_MAX:,} values")
                self.classes.append((point.target, own := []))
            _add(own, point.values)
            _add(self.spreads, point.values)
        return answer
