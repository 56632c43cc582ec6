"""The default anomaly detector, which scores a point by how unlike all earlier points it is.

Each point is seen in four views: (0) its value with the recent level, (1) its step from the point
before, (2) the shape of the last 16 points, and (3) the slow level with the slow roughness. In each
view, the distance to the nearest earlier point is compared with the largest such distances so far.
That makes the score independent of the unit, and of how noisy the series usually is.

All arithmetic is element by element, so batch boundaries do not change a single bit of a score.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from headrace_services.mining.model import Model, Point

type Array = Any
HISTORY = 4000
"""How many earlier points a point is compared with."""
_FAST = 16
_SLOW = 64
"""The fast and the slow moving averages span about this many points."""
_GAPS = _FAST, 1, _FAST, _SLOW
"""For each view: a point fewer than this many steps back shares too much to be a precedent."""
_BLOCK = 12
"""Large distances come in runs, so only the greatest of each block of points is remembered."""
_STRIDE = 2 * _BLOCK
"""The history's start moves by this many points, which are computed together."""
_WARM_UP = 60
"""The distances of the first points are not remembered, as those have too few precedents."""
_TAIL_MAX = 10
"""At most this many of the greatest peaks make up the tail that a distance is compared with."""
_SLACK = 0.15
"""This share of the tail's threshold is added to its scale, lest a flat tail inflate scores."""
_QUIET = 75
_WORSE = 10.0
"""After an anomaly, `_QUIET` points score under a half, unless they are `_WORSE` times worse."""


class Anomaly(Model):
    """Answers with a score from 0 to 1, of which a half or more marks an anomaly."""

    count: int = 0
    past: bytes = b""
    """A row for each point: value, fast level, step, slow level, slow step."""
    peaks: bytes = b""
    """A row for each block, the last still open: its greatest distance in each view."""
    quiet_until: int = 0
    """The count up to which scores are halved, because of the last anomaly."""
    last_excess: float = 0.0
    """The excess of the last anomaly."""

    @property
    def points_learnt(self) -> int:
        return self.count

    def take(self, points: Sequence[Point]) -> list[float]:
        known = np.frombuffer(self.past, "<f8").reshape(-1, 5)
        rows = np.concatenate([known, self._features(points, known)])
        series = rows.T.copy()
        origin = self.count - len(known)  # The number of the point in the first row.
        peaks = np.frombuffer(self.peaks, "<f8").reshape(-1, 4).copy()
        scores: list[float] = []
        stop = self.count + len(points)
        # Fresh memory for each matrix would cost more than filling it.
        size = (min(len(points), _STRIDE) + _FAST) * (min(len(rows), HISTORY + _STRIDE) + _FAST)
        scratch = np.empty((2, size), np.float32)
        while self.count < stop:
            first = self.count
            stride_start = first - first % _STRIDE
            last = min(stride_start + _STRIDE, stop)
            oldest = max(stride_start - HISTORY, 0)
            recent = series[:, oldest - origin : last - origin]
            narrow, unit = _as_float32(recent, stride_start - oldest + 1)
            distances = _distances(narrow, last - first, scratch) * unit
            while len(distances):
                size = _BLOCK - self.count % _BLOCK
                block, distances = distances[:size], distances[size:]
                if size == _BLOCK and self.count >= _WARM_UP:
                    peaks = np.concatenate([peaks[-(HISTORY // _BLOCK) :], np.zeros((1, 4))])
                own = rows[self.count - origin :][: len(block)]
                rounding = 1e-12 * np.abs(own[:, 3]) + 1e-5 * own[:, 4]
                scores += map(self._score, _excesses(block, peaks[:-1], rounding).tolist())
                peaks[-1:] = np.maximum(peaks[-1:], block.max(axis=0))
        self.past = rows[-HISTORY - _STRIDE :].astype("<f8").tobytes()
        self.peaks = peaks.astype("<f8").tobytes()
        return scores

    def _features(self, points: Sequence[Point], known: Array) -> Array:
        """Return a row of `past` for each point, going on from the rows that are `known`."""
        values = [min(max(point.values[0], -1e150), 1e150) for point in points]  # Squares must fit.
        before, fast, _, slow, rough = known[-1].tolist() if len(known) else [values[0], 0, 0, 0, 0]
        rows = []
        for number, value in enumerate(values, self.count + 1):
            step = abs(value - before)
            before = value
            fast += (value - fast) / min(number, _FAST)
            slow += (value - slow) / min(number, _SLOW)
            rough += (step - rough) / min(number, _SLOW)
            rows.append((value, fast, step, slow, rough))
        return np.array(rows)

    def _score(self, excess: float) -> float:
        """Turn the excess of the next point into its score, and count the point."""
        self.count += 1
        score = 1 - 1 / (1 + excess)
        if self.count <= self.quiet_until and excess < _WORSE * self.last_excess:
            return score / 2
        if excess >= 1:
            self.quiet_until = self.count + _QUIET
            self.last_excess = excess
        return score


def _as_float32(series: Array, settled: int) -> tuple[Array, float]:
    """Centre and scale a series so that it fits 32 bits, which doubles the speed. Also return the unit.

    Only the first `settled` points set the centre and the unit, so that later points cannot
    change the score of earlier ones.
    """
    centred = series - series[:, settled - 1, None]
    unit = float(np.abs(centred[0, :settled]).max()) or 1.0
    most = 1e18 * unit
    return (np.clip(centred, -most, most, out=centred) / unit).astype(np.float32), unit


def _distances(series: Array, count: int, scratch: Array) -> Array:
    """Return the distance in each view from each of the last `count` points to the nearest earlier point."""
    value, fast, step, slow, rough = series
    found = np.empty((count, 4))
    indices = np.arange(len(value))

    def matrix(which: int, rows: int, columns: int) -> Array:
        return scratch[which, : rows * columns].reshape(rows, columns)

    def squares(which: int, values: Array, rows: int = count) -> Array:
        apart = np.subtract(values[-rows:, None], values, out=matrix(which, rows, len(values)))
        return np.multiply(apart, apart, out=apart)

    def record_nearest(view: int, apart: Array, more: Array = None) -> None:
        if more is not None:
            apart += more
        near = slice(-count - _GAPS[view], None)
        apart[:, near][indices[near] > indices[-count:, None] - _GAPS[view]] = np.inf
        found[:, view] = apart.min(axis=1)

    record_nearest(1, squares(0, step))
    record_nearest(3, squares(0, slow), squares(1, rough))
    shape = squares(0, np.concatenate([np.full(_FAST - 1, value[0]), value]), count + _FAST - 1)
    record_nearest(0, squares(1, fast), shape[_FAST - 1 :, _FAST - 1 :])
    # Sums along diagonals, by doubling, are the distances between the runs that end at two points.
    for doubling, span in enumerate((1, 2, 4, 8), 1):
        later = shape[span:, span:]
        shape = np.add(later, shape[:-span, :-span], out=matrix(doubling % 2, *later.shape))
    record_nearest(2, shape)
    return np.sqrt(np.where(np.isinf(found), 0, found))


def _excesses(distances: Array, peaks: Array, rounding: Array) -> Array:
    """Return how far each point is above the tail of the peaks in its worst view, in units of the
    tail's own mean excess."""
    if len(peaks) < 3:
        return np.zeros(len(distances))
    top = max(2, min(_TAIL_MAX, len(peaks) // 5))
    tail = np.sort(peaks, axis=0)[-top - 1 :]
    scale = (tail[1:] - tail[0]).sum(axis=0) / top + _SLACK * tail[0]
    # What is within rounding of the series' own size is no change.
    excesses = (distances - tail[0]) / (scale + rounding[:, None] + 1e-150)
    return np.maximum(excesses.max(axis=1), 0)
