"""Durable workflows over event streams and over services that come and go."""

import importlib
from typing import TYPE_CHECKING, Any

from headrace_broker.kit.service import Rejected, Service, Unavailable, current_call

if TYPE_CHECKING:
    from headrace.client import ApiError, Client
    from headrace.node.embedding import embed
    from headrace.node.node import Settings
    from headrace_broker.memory.transfers import MemoryShortError

__all__ = [
    "ApiError",
    "Client",
    "MemoryShortError",
    "Rejected",
    "Service",
    "Settings",
    "Unavailable",
    "current_call",
    "embed",
]
_SLOW_TO_IMPORT = {
    "ApiError": "headrace.client",
    "Client": "headrace.client",
    "MemoryShortError": "headrace_broker.memory.transfers",
    "Settings": "headrace.node.node",
    "embed": "headrace.node.embedding",
}


def __getattr__(name: str) -> Any:
    if name not in _SLOW_TO_IMPORT:
        raise AttributeError(f"module 'headrace' has no attribute {name!r}")
    return getattr(importlib.import_module(_SLOW_TO_IMPORT[name]), name)
