"""`$risk`: the chance that a call fails, learned online from each call of the same operation.

A call fails by its endpoint or by its parameters. Each cause is a logistic model over a few bins, and
a failure is put down to each by its share. So bad parameters do not give an endpoint a bad name.
"""

import math
from bisect import bisect
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

import xxhash
from msgspec import Struct

from headrace_broker.broker import Route
from headrace_broker.calls import Request
from headrace_broker.endpoint_state import EndpointState
from headrace_engine.storage.state_tree import StateTree

_PRIOR, _RATE, _SLOTS, _FEATURES_MAX = -3.5, 0.6, 4096, 64
_MEMORY = 0.998
"""Of each weight's past gradients, so that it never stops learning."""
_SHARES = 0.03, 0.1, 0.2, 0.4, 0.6, 0.8
_SLOWDOWNS = 1.25, 1.6, 2.0, 2.6, 3.5, 5.0
_FADE = 0.97
"""Each time an endpoint is asked about and not called, what is known of it counts for less."""
_SAVE_S, _ENDPOINTS_MAX = 1.0, 1000


class _Weights(Struct):
    bins: dict[int, tuple[float, float]] = {}
    """Each weight, and the sum of its squared gradients."""

    def chance(self, features: list[int]) -> float:
        score = _PRIOR + sum(self.bins.get(feature, (0.0,))[0] for feature in features)
        return 1 / (1 + math.exp(-max(min(score, 12), -12)))

    def learn(self, features: list[int], error: float) -> None:
        step = _RATE * error / math.sqrt(len(features))
        for feature in features:
            weight, squares = self.bins.get(feature, (0.0, 0.1))
            squares = squares * _MEMORY + error * error + 1e-3
            self.bins[feature] = weight + step / math.sqrt(squares), squares


class _Model(Struct):
    endpoint: _Weights
    parameters: _Weights


class _Lately(Struct):
    """How an endpoint has been doing."""

    errors: float = 0.0
    errors_slowly: float = 0.0
    slowdown: float = 1.0
    usual_s: float = 0.0
    trust: float = 1.0

    def features(self, member: EndpointState) -> list[int]:
        trust = self.trust
        bins = (
            bisect(_SHARES, self.errors * trust),
            bisect(_SHARES, self.errors_slowly * trust),
            bisect(_SLOWDOWNS, self.slowdown**trust),
            bisect(_SHARES, member.load or 0) + ((member.load or 0) > 0.95),
        )
        return [0, *(10 * place + number for place, number in enumerate(bins, 1))]

    def note(self, blame: float, seconds: float | None) -> None:
        trust, self.trust = self.trust, 1.0
        self.errors += 0.5 * (blame - self.errors * trust) - self.errors * (1 - trust)
        self.errors_slowly += 0.1 * (blame - self.errors_slowly * trust) - self.errors_slowly * (
            1 - trust
        )
        self.slowdown **= trust
        if seconds is not None:
            ratio = (seconds + 1e-3) / (self.usual_s or seconds + 1e-3)
            self.slowdown = math.sqrt(self.slowdown * ratio)
            # What is usual follows a fall soon and a rise slowly.
            self.usual_s = (self.usual_s or seconds + 1e-3) * ratio ** (0.05 if ratio < 1 else 0.01)


def _features(parameters: dict[str, Any]) -> list[int]:
    """Hashed, so that the model holds none of the values."""

    def words(name: str, value: Any, depth: int) -> Iterator[str]:
        if type(value) in (int, float) and value and math.isfinite(value):
            size, sign = math.log2(abs(value)), value > 0
            yield from (f"{name} {sign} {fine} {math.floor(size * fine)}" for fine in (1, 4, 16))
        elif isinstance(value, dict) and depth:
            for key, inner in value.items():
                yield from words(f"{name}.{key}", inner, depth - 1)
        elif isinstance(value, str | list | dict):
            yield f"{name} long {len(value).bit_length()}"
            if isinstance(value, str):
                yield f"{name}={value[:100]}"
        else:
            yield f"{name} is {value}"

    found = zip(words("", parameters, 3), range(_FEATURES_MAX), strict=False)
    return [
        _SLOTS,
        *(xxhash.xxh32_intdigest(word.encode(errors="replace")) % _SLOTS for word, _ in found),
    ]


class Risks:
    def __init__(self, tree: StateTree, now: Callable[[], float]) -> None:
        self._tree, self._now = tree, now
        self.is_used = False
        """Whether any run has asked for `$risk`. Until then, calls do not pay for learning."""
        self._saved: dict[str, float] = {}
        self._lately: OrderedDict[tuple[str, str], _Lately] = OrderedDict()

    def _endpoint(self, name: str, member: EndpointState) -> _Lately:
        key = name, member.endpoint.address
        lately = self._lately[key] = self._lately.pop(key, _Lately())
        if len(self._lately) > _ENDPOINTS_MAX:
            self._lately.popitem(last=False)
        return lately

    def predict(self, service: str, member: EndpointState, request: Request) -> dict[str, float]:
        self.is_used = True
        name = f"{service} {request.operation}"
        if not (model := self._tree.get(name, _Model)):
            self._tree.set(name, model := _Model(_Weights(), _Weights()))
        lately = self._endpoint(name, member)
        there = model.endpoint.chance(lately.features(member))
        these = model.parameters.chance(_features(request.parameters))
        lately.trust *= _FADE
        return {"risk": 1 - (1 - there) * (1 - these), "endpoint": there, "parameters": these}

    def learn(self, route: Route, request: Request, seconds: float, has_failed: bool) -> None:
        name, member = f"{route.service} {request.operation}", route.member
        if not (member and route.endpoint and (model := self._tree.get(name, _Model))):
            return
        lately = self._endpoint(name, member)
        causes = (
            (model.endpoint, lately.features(member)),
            (model.parameters, _features(request.parameters)),
        )
        there, these = (weights.chance(features) for weights, features in causes)
        risk = 1 - (1 - there) * (1 - these)
        for (weights, features), chance in zip(causes, (there, these), strict=True):
            weights.learn(features, has_failed * chance / risk - chance)
        lately.note(has_failed * there / risk, None if has_failed else seconds)
        if (now := self._now()) - self._saved.get(name, 0) >= _SAVE_S:
            self._saved[name] = now
            self._tree.set(name, model)
