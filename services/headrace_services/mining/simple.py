"""The `<mine>` algorithms whose state is a few numbers: scale, forecast, cluster and classify."""

import math
from typing import Any, NamedTuple, Self

from msgspec import Struct, field

from headrace_services.mining.model import Model, Point


class _Gains(NamedTuple):
    """The share of a forecast's error by which each component of a smoother is corrected."""

    level: float
    trend: float
    season: float


_GAINS = (
    _Gains(1, 0, 0),  # This smoother repeats the last value.
    _Gains(0.9, 0.7, 0),
    _Gains(0.4, 0.1, 0),
    _Gains(0.05, 0, 0),
    _Gains(0.02, 0, 0.5),
    _Gains(0.3, 0.02, 0.3),
)
_DAMPING = 0.95
_ERROR_MEMORY = 50
"""About how many points a smoother's recent error is averaged over."""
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
    """Add each value to the spread of its column, which is created if it is not there yet."""
    spreads += [Spread() for _ in values[len(spreads) :]]
    for spread, value in zip(spreads, values, strict=True):
        spread.add(value)


class Scale(Model):
    """Answers with a z-score: how many standard deviations a value is from the earlier values' mean."""

    seen: Spread = field(default_factory=Spread)

    @property
    def points_learnt(self) -> int:
        return self.seen.count

    def take_one(self, point: Point) -> float | None:
        (value,) = point.values
        seen = self.seen
        answer = (value - seen.mean) / math.sqrt(seen.variance) if seen.variance > 0 else None
        seen.add(value)
        return answer


class Smoother(Struct, array_like=True):
    """Additive Holt-Winters with a damped trend. The season is the hour of the day, in UTC."""

    level: float
    trend: float = 0.0
    miss: float = 0.0
    """The moving average of its absolute error."""
    hours: dict[int, float] = {}
    """The seasonal component, by hour of the day."""


class Forecast(Model):
    """Predicts each value. Of several smoothers, the one with the least recent error answers."""

    smoothers: list[Smoother] = []

    def take_one(self, point: Point) -> float | None:
        (value,) = point.values
        if not self.smoothers:
            self.smoothers = [Smoother(value) for _ in _GAINS]
            return None
        hour = int((point.time_s or 0) // 3600 % 24)
        answer = None
        least_miss = math.inf
        for smoother, gains in zip(self.smoothers, _GAINS, strict=True):
            smoother.trend *= _DAMPING
            season = smoother.hours.get(hour, 0.0)
            expected = smoother.level + smoother.trend + season
            if smoother.miss < least_miss:
                answer = expected
                least_miss = smoother.miss
            error = value - expected
            smoother.miss += (abs(error) - smoother.miss) / _ERROR_MEMORY
            smoother.level += smoother.trend + gains.level * error
            smoother.trend += gains.trend * error
            if gains.season and point.time_s is not None:
                smoother.hours[hour] = season + gains.season * error
        return answer


class Centre(Struct, array_like=True):
    """A cluster: how many points it has, and their mean in each column."""

    count: int
    means: list[float]


class Cluster(Model):
    """Online agglomerative clustering, with each column in units of its own spread.

    A point joins the nearest centre, unless merging two centres costs less by Ward's measure:
    then the point starts a cluster under the number that falls free. So an unlucky start does not
    last. The answer is the number of the point's cluster.
    """

    takes_several = True
    wanted: int = 0
    spreads: list[Spread] = []
    centres: list[Centre] = []

    @classmethod
    def new(cls, clusters: int) -> Self:
        return cls(clusters)

    @property
    def points_learnt(self) -> int:
        return self.spreads[0].count if self.spreads else 0

    def take_one(self, point: Point) -> int:
        _add(self.spreads, point.values)
        centres = self.centres
        new = Centre(1, point.values)
        weights = [1 / spread.variance if spread.variance > 0 else 0.0 for spread in self.spreads]

        def cost(a: Centre, b: Centre) -> float:
            columns = zip(weights, a.means, b.means, strict=True)
            apart = sum(weight * (x - y) * (x - y) for weight, x, y in columns)
            return apart * a.count * b.count / (a.count + b.count)

        joins = ((cost(centre, new), index) for index, centre in enumerate(centres))
        join_cost, nearest = min(joins, default=(1.0, 0))
        if join_cost and len(centres) < self.wanted:
            centres.append(new)
            return len(centres) - 1
        merges = (
            (cost(a, b), i, j) for j, b in enumerate(centres) for i, a in enumerate(centres[:j])
        )
        merge_cost, *pair = min(merges, default=(math.inf, 0, 0))
        if merge_cost < join_cost:
            freed, kept = sorted(pair, key=lambda index: centres[index].count)
            centres[kept] = _merged(centres[kept], centres[freed])
            centres[freed] = new
            return freed
        centres[nearest] = _merged(centres[nearest], new)
        return nearest


def _merged(a: Centre, b: Centre) -> Centre:
    count = a.count + b.count
    means = [x + (y - x) * b.count / count for x, y in zip(a.means, b.means, strict=True)]
    return Centre(count, means)


class KnownClass(Struct, array_like=True):
    """One value of the target, and the spread of each column over the rows that had that value."""

    target: Any
    spreads: list[Spread]


class Classify(Model):
    """Gaussian naive Bayes. A row with no target is answered, and teaches nothing."""

    takes_several = True
    needs_target = True
    spreads: list[Spread] = []
    """The spread of each column over the rows of all classes."""
    classes: list[KnownClass] = []

    @property
    def points_learnt(self) -> int:
        return self.spreads[0].count if self.spreads else 0

    def take_one(self, point: Point) -> Any:
        answer = None
        if self.classes:
            answer = max(self.classes, key=lambda known: self._log_likelihood(known, point)).target
        if point.target is not None:
            _add(self._class_of(point.target).spreads, point.values)
            _add(self.spreads, point.values)
        return answer

    def _log_likelihood(self, known: KnownClass, point: Point) -> float:
        total = math.log(known.spreads[0].count)
        for own, overall, value in zip(known.spreads, self.spreads, point.values, strict=True):
            # A new class has no variance, so each counts one more row with the overall variance.
            variance = (own.squares + overall.variance) / own.count
            if variance > 0:
                deviation = value - own.mean
                total -= (math.log(variance) + deviation * deviation / variance) / 2
        return total

    def _class_of(self, target: Any) -> KnownClass:
        """Return the class of a target, which is added if it is new."""
        for known in self.classes:
            if known.target == target:
                return known
        if len(self.classes) == _CLASSES_MAX:
            raise ValueError(f"the target has over {_CLASSES_MAX:,} values")
        self.classes.append(KnownClass(target, []))
        return self.classes[-1]
