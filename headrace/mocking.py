"""Services whose operations always give the same answer."""

from collections.abc import Callable, Sequence
from typing import Any

from headrace_broker.kit.service import Service
from headrace_dscl.errors import InvalidError
from headrace_dscl.values import from_text


def services(mocks: Sequence[str]) -> dict[str, Service]:
    """Each mock is like `service.operation=JSON`. Raises `InvalidError`."""
    found: dict[str, Service] = {}
    for mock in mocks:
        target, _, text = mock.partition("=")
        name, _, operation = target.rpartition(".")
        if not (name and text):
            raise InvalidError(f"{mock!r} is no mock", "write SERVICE.OPERATION=JSON")
        answer = _answering(from_text(text, "json"))
        found.setdefault(name, Service(name)).operations[operation] = answer
    return found


def _answering(answer: Any) -> Callable[..., Any]:
    async def mock(**_: Any) -> Any:
        return answer

    return mock
