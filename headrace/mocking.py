"""Mock services, whose operations always return the same value."""

from collections.abc import Callable, Sequence
from typing import Any

from headrace_broker.kit.service import Service
from headrace_dscl.errors import InvalidError
from headrace_dscl.values import from_text


def services(mocks: Sequence[str]) -> dict[str, Service]:
    """Return services by name, from mocks like `service.operation=JSON`. Raises `InvalidError`."""
    found: dict[str, Service] = {}
    for mock in mocks:
        target, _, text = mock.partition("=")
        name, _, operation = target.rpartition(".")
        if not (name and text):
            raise InvalidError(f"{mock!r} is no mock", "write SERVICE.OPERATION=JSON")
        service = found.setdefault(name, Service(name))
        service.operations[operation] = _always_returning(from_text(text, "json"))
    return found


def _always_returning(value: Any) -> Callable[..., Any]:
    async def mock(**_: Any) -> Any:
        return value

    return mock
