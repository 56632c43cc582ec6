"""The import by which cluster/ finds `Nodes`."""

from headrace.schemas.server import Nodes

__all__ = ["Nodes"]
