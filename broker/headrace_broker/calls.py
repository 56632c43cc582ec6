"""A call, and what it takes to be an endpoint."""

from typing import Any, Literal, Protocol

from msgspec import Struct


class Rows(Protocol):
    """A batch, in the two forms that services take."""

    @property
    def table(self) -> Any:
        """A `pyarrow.Table`."""

    async def json(self) -> bytes:
        """A JSON array of objects."""


class Request(Struct, gc=False):
    verb: Literal["invoke", "create", "query", "destroy"]
    operation: str
    """The operation to invoke, or the data element to query."""
    parameters: dict[str, Any]
    key: str
    """Names this request: every repeat of it has the same."""
    trace: str
    """32 hex digits that all calls of a run share."""
    rows: Rows | None = None
    """Goes as the parameter `rows`."""
    from_row: bool = False
    """The parameters are a row's columns, of which a function may take only some."""


class Endpoint(Protocol):
    address: str

    async def send(self, request: Request, instance: str | None) -> Any:
        """The result: a JSON value, or a `pyarrow.Table` for a request with rows.

        `instance` is a handle that `create` gave. Raises `FailedError` or `NeverSentError`.
        """
