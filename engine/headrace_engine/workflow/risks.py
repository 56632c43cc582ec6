"""`$risk`: the probability that a call fails, learned online from the calls of the same operation.

A call fails because of its endpoint or because of its parameters. Each cause has a logistic model
over binned features, trained with an adaptive step as in AdaGrad. A failure is attributed to each
cause by its share of the predicted risk, so bad parameters do not count against an endpoint.

The weights are stored. The recent statistics of each endpoint are only in memory.
"""

import math
from bisect import bisect
from collections import OrderedDict
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, TypedDict

import xxhash
from msgspec import Struct

from headrace_broker.broker import Route
from headrace_broker.calls import Request
from headrace_broker.endpoint_state import EndpointState
from headrace_engine.storage.state_tree import StateTree

_PRIOR = -3.5
"""The log-odds of a failure, for each cause, before anything is learned."""
_LEARNING_RATE = 0.6
_SLOTS = 4096
"""How many weights the features of parameters are hashed to."""
_FEATURES_MAX = 64
_GRADIENT_DECAY = 0.998
"""How much of its past squared gradients a weight keeps at each step, so that it never stops learning."""
_SHARES = 0.03, 0.1, 0.2, 0.4, 0.6, 0.8
_SLOWDOWNS = 1.25, 1.6, 2.0, 2.6, 3.5, 5.0
"""These two are the edges of the bins for an endpoint's error rates and load, and for its slowdown."""
_TRUST_DECAY = 0.97
"""Each time an endpoint is asked about and not called, what is known of it counts for less."""
_SAVE_S = 1.0
_ENDPOINTS_MAX = 1000


class RiskEstimate(TypedDict):
    """The probability that a call fails: in all, and by each cause."""

    risk: float
    endpoint: float
    parameters: float


class _Weights(Struct):
    """A logistic model over binary features."""

    bins: dict[int, tuple[float, float]] = {}
    """Each weight, and the sum of its squared gradients."""

    def chance(self, features: list[int]) -> float:
        score = _PRIOR + sum(self.bins.get(feature, (0.0,))[0] for feature in features)
        return 1 / (1 + math.exp(-max(min(score, 12), -12)))

    def learn(self, features: list[int], error: float) -> None:
        step = _LEARNING_RATE * error / math.sqrt(len(features))
        for feature in features:
            weight, squares = self.bins.get(feature, (0.0, 0.1))
            squares = squares * _GRADIENT_DECAY + error * error + 1e-3
            self.bins[feature] = weight + step / math.sqrt(squares), squares


class _Model(Struct):
    """The stored models of one operation, one for each cause of failure."""

    endpoint: _Weights
    parameters: _Weights


class _EndpointStats(Struct):
    """Moving averages of an endpoint's recent errors and latency, for one operation."""

    errors: float = 0.0
    errors_slowly: float = 0.0
    """The error rate over more calls than `errors`."""
    slowdown: float = 1.0
    """The recent latency, as a multiple of the usual latency."""
    usual_s: float = 0.0
    trust: float = 1.0
    """How much these numbers still count. It decays while the endpoint is not called."""

    def features(self, state: EndpointState) -> list[int]:
        trust = self.trust
        bins = (
            bisect(_SHARES, self.errors * trust),
            bisect(_SHARES, self.errors_slowly * trust),
            bisect(_SLOWDOWNS, self.slowdown**trust),
            bisect(_SHARES, state.load or 0) + ((state.load or 0) > 0.95),
        )
        return [0, *(10 * index + number for index, number in enumerate(bins, 1))]

    def observe(self, blame: float, seconds: float | None) -> None:
        """Add a call. `blame` is the endpoint's share of a failure, and only a success has `seconds`."""
        trust = self.trust
        self.trust = 1.0
        self.errors = _moving_average(self.errors, blame, 0.5, trust)
        self.errors_slowly = _moving_average(self.errors_slowly, blame, 0.1, trust)
        self.slowdown **= trust
        if seconds is not None:
            ratio = (seconds + 1e-3) / (self.usual_s or seconds + 1e-3)
            self.slowdown = math.sqrt(self.slowdown * ratio)
            # What is usual follows a fall soon and a rise slowly.
            self.usual_s = (self.usual_s or seconds + 1e-3) * ratio ** (0.05 if ratio < 1 else 0.01)


def _moving_average(average: float, sample: float, weight: float, trust: float) -> float:
    """Decay an average by `trust`, and then move it towards a sample by `weight`."""
    return average + (weight * (sample - average * trust) - average * (1 - trust))


def _parameter_features(parameters: dict[str, Any]) -> list[int]:
    """Return the features of a call's parameters. They are hashed, so the model holds no values."""

    def tokens(name: str, value: Any, depth: int) -> Iterator[str]:
        if type(value) in (int, float) and value and math.isfinite(value):
            size = math.log2(abs(value))
            sign = value > 0
            yield from (f"{name} {sign} {fine} {math.floor(size * fine)}" for fine in (1, 4, 16))
        elif isinstance(value, dict) and depth:
            for key, inner in value.items():
                yield from tokens(f"{name}.{key}", inner, depth - 1)
        elif isinstance(value, str | list | dict):
            yield f"{name} long {len(value).bit_length()}"
            if isinstance(value, str):
                yield f"{name}={value[:100]}"
        else:
            yield f"{name} is {value}"

    found = islice(tokens("", parameters, 3), _FEATURES_MAX)
    return [
        _SLOTS,  # The bias, which every call has.
        *(xxhash.xxh32_intdigest(token.encode(errors="replace")) % _SLOTS for token in found),
    ]


class Risks:
    """Predicts and learns the risk of calls, with one model for each operation of each service."""

    def __init__(self, tree: StateTree, now: Callable[[], float]) -> None:
        self._tree = tree
        self._now = now
        self.is_used = False
        """Whether any run has asked for `$risk`. Until then, calls do not pay for learning."""
        self._saved_at: dict[str, float] = {}
        self._stats: OrderedDict[tuple[str, str], _EndpointStats] = OrderedDict()

    def _stats_of(self, name: str, state: EndpointState) -> _EndpointStats:
        """Return an endpoint's statistics, which are kept for the most recently used endpoints."""
        key = name, state.endpoint.address
        stats = self._stats[key] = self._stats.pop(key, _EndpointStats())
        if len(self._stats) > _ENDPOINTS_MAX:
            self._stats.popitem(last=False)
        return stats

    def predict(self, service: str, state: EndpointState, request: Request) -> RiskEstimate:
        """Return the risk of sending this request to this endpoint."""
        self.is_used = True
        name = f"{service} {request.operation}"
        model = self._tree.get(name, _Model)
        if model is None:
            model = _Model(_Weights(), _Weights())
            self._tree.set(name, model)
        stats = self._stats_of(name, state)
        by_endpoint = model.endpoint.chance(stats.features(state))
        by_parameters = model.parameters.chance(_parameter_features(request.parameters))
        stats.trust *= _TRUST_DECAY
        return {
            "risk": 1 - (1 - by_endpoint) * (1 - by_parameters),
            "endpoint": by_endpoint,
            "parameters": by_parameters,
        }

    def learn(self, route: Route, request: Request, seconds: float, has_failed: bool) -> None:
        """Train on a finished call, if the risk of its operation has ever been asked for."""
        name = f"{route.service} {request.operation}"
        state = route.chosen
        if not (state and route.endpoint and (model := self._tree.get(name, _Model))):
            return
        stats = self._stats_of(name, state)
        causes = (
            (model.endpoint, stats.features(state)),
            (model.parameters, _parameter_features(request.parameters)),
        )
        by_endpoint, by_parameters = (weights.chance(features) for weights, features in causes)
        risk = 1 - (1 - by_endpoint) * (1 - by_parameters)
        for (weights, features), chance in zip(causes, (by_endpoint, by_parameters), strict=True):
            weights.learn(features, has_failed * chance / risk - chance)
        stats.observe(has_failed * by_endpoint / risk, None if has_failed else seconds)
        now = self._now()
        if now - self._saved_at.get(name, 0) >= _SAVE_S:
            self._saved_at[name] = now
            self._tree.set(name, model)
