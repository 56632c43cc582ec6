"""The default anomaly detector: how much further from all its past a series is than it has ever been.

Each point is seen in four views: its value with the recent level, its step, the shape of the last
16 points, and the slow level with the slow roughness. In each, the distance to the nearest earlier
point is set against the largest such distances so far, which makes the score free of units and of
the series' habits. All arithmetic is element by element, so batch cuts do not change a bit of it.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from headrace_services.mining.model import Model, Point

Array: TypeAlias = Any
HISTORY, _FAST, _SLOW = 4000, 16, 64
_GAPS = _FAST, 1, _FAST, _SLOW
"""By view: a nearer point shares too much with this one to count as a precedent."""
_BLOCK = 12
"""Distances come in runs, so the past's are judged by the greatest of each block."""
_STRIDE = 2 * _BLOCK
"""The history's start moves by this many points, which are computed together."""
_WARM, _TOP, _SLACK = 60, 10, 0.15
_QUIET, _WORSE = 75, 10.0
"""After an anomaly, this many points stay under a half, unless they are so many times worse."""


class Anomaly(Model):
    count: int = 0
    past: bytes = b""
    """A row for each point: value, fast level, step, slow level, slow step."""
    peaks: bytes = b""
    """A row for each block, the last still open: its greatest distance in each view."""
    quiet_until: int = 0
    last_excess: float = 0.0

    def take(self, points: Sequence[Point]) -> list[float]:
        known = np.frombuffer(self.past, "<f8").reshape(-1, 5)
        rows = np.concatenate([known, self._described(points, known)])
        series, origin = rows.T.copy(), self.count - len(known)
        peaks = np.frombuffer(self.peaks, "<f8").reshape(-1, 4).copy()
        scores, stop = list[float](), self.count + len(points)
        # Fresh memory for each matrix would cost more than filling it.
        size = (min(len(points), _STRIDE) + _FAST) * (min(len(rows), HISTORY + _STRIDE) + _FAST)
        scratch = np.empty((2, size), np.float32)
        while (first := self.count) < stop:
            last = min(first - first % _STRIDE + _STRIDE, stop)
            oldest = max(first - first % _STRIDE - HISTORY, 0)
            recent = series[:, oldest - origin : last - origin]
            narrow, unit = _narrowed(recent, first - first % _STRIDE - oldest + 1)
            distances = _distances(narrow, last - first, scratch) * unit
            while len(distances):
                size = _BLOCK - self.count % _BLOCK
                block, distances = distances[:size], distances[size:]
                if size == _BLOCK and self.count >= _WARM:
                    peaks = np.concatenate([peaks[-(HISTORY // _BLOCK) :], np.zeros((1, 4))])
                own = rows[self.count - origin :][: len(block)]
                sizes = 1e-12 * np.abs(own[:, 3]) + 1e-5 * own[:, 4]
                scores += map(self._score, _excesses(block, peaks[:-1], sizes).tolist())
                peaks[-1:] = np.maximum(peaks[-1:], block.max(axis=0))
        self.past = rows[-HISTORY - _STRIDE :].astype("<f8").tobytes()
        self.peaks = peaks.astype("<f8").tobytes()
        return scores

    def _described(self, points: Sequence[Point], known: Array) -> Array:
        values = [min(max(point.values[0], -1e150), 1e150) for point in points]  # Squares must fit.
        before, fast, _, slow, rough = known[-1].tolist() if len(known) else [values[0], 0, 0, 0, 0]
        rows = []
        for number, value in enumerate(values, self.count + 1):
            step, before = abs(value - before), value
            fast += (value - fast) / min(number, _FAST)
            slow += (value - slow) / min(number, _SLOW)
            rough += (step - rough) / min(number, _SLOW)
            rows.append((value, fast, step, slow, rough))
        return np.array(rows)

    def _score(self, excess: float) -> float:
        self.count += 1
        score = 1 - 1 / (1 + excess)
        if self.count <= self.quiet_until and excess < _WORSE * self.last_excess:
            return score / 2
        if excess >= 1:
            self.quiet_until, self.last_excess = self.count + _QUIET, excess
        return score


def _narrowed(series: Array, settled: int) -> tuple[Array, float]:
    """In 32 bits, which doubles the speed, and the unit. The first `settled` points set that and the origin."""
    centred = series - series[:, settled - 1, None]
    unit = float(np.abs(centred[0, :settled]).max()) or 1.0
    most = 1e18 * unit
    return (np.clip(centred, -most, most, out=centred) / unit).astype(np.float32), unit


def _distances(series: Array, count: int, scratch: Array) -> Array:
    """For the last `count` points, in each view: how far the nearest earlier one is."""
    value, fast, step, slow, rough = series
    found, places = np.empty((count, 4)), np.arange(len(value))

    def matrix(which: int, rows: int, columns: int) -> Array:
        return scratch[which, : rows * columns].reshape(rows, columns)

    def squares(which: int, values: Array, rows: int = count) -> Array:
        apart = np.subtract(values[-rows:, None], values, out=matrix(which, rows, len(values)))
        return np.multiply(apart, apart, out=apart)

    def note(view: int, apart: Array, more: Array = None) -> None:
        if more is not None:
            apart += more
        near = slice(-count - _GAPS[view], None)
        apart[:, near][places[near] > places[-count:, None] - _GAPS[view]] = np.inf
        found[:, view] = apart.min(axis=1)

    note(1, squares(0, step))
    note(3, squares(0, slow), squares(1, rough))
    shape = squares(0, np.concatenate([np.full(_FAST - 1, value[0]), value]), count + _FAST - 1)
    note(0, squares(1, fast), shape[_FAST - 1 :, _FAST - 1 :])
    # Sums along diagonals, by doubling, are the distances between the runs that end at two points.
    for turn, span in enumerate((1, 2, 4, 8), 1):
        later = shape[span:, span:]
        shape = np.add(later, shape[:-span, :-span], out=matrix(turn % 2, *later.shape))
    note(2, shape)
    return np.sqrt(np.where(np.isinf(found), 0, found))


def _excesses(distances: Array, peaks: Array, sizes: Array) -> Array:
    """How far each lies above the tail of the peaks, in the mean of that tail's own excesses."""
    if len(peaks) < 3:
        return np.zeros(len(distances))
    top = max(2, min(_TOP, len(peaks) // 5))
    tail = np.sort(peaks, axis=0)[-top - 1 :]
    scale = (tail[1:] - tail[0]).sum(axis=0) / top + _SLACK * tail[0]
    # What is within rounding of the series' own size is no change.
    excesses = (distances - tail[0]) / (scale + sizes[:, None] + 1e-150)
    return np.maximum(excesses.max(axis=1), 0)
