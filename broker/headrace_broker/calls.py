"""A call, and what it takes to be an endpoint."""

from collections.abc import Collection
from typing import Any, Literal, Protocol

import msgspec
from msgspec import Struct

from headrace_broker.faults import Outcome
from headrace_broker.signatures import Offer

Verb = Literal["invoke", "create", "query", "destroy"]
REPLY_BYTES_MAX = 64 * 2**20


class Rows(Protocol):
    """A batch, in the two forms that services take."""

    @property
    def table(self) -> Any:
        """A `pyarrow.Table`."""

    async def json(self) -> bytes:
        """A JSON array of objects."""


class Request(Struct, gc=False):
    verb: Verb
    operation: str
    """The operation to invoke, or the data element to query."""
    parameters: dict[str, Any]
    key: str
    """Names this request: every repeat of it has the same."""
    trace: str
    """32 hex digits that all calls of a run share."""
    rows: Rows | None = None
    """Goes as the parameter `rows`."""
    columns: Collection[str] = ()
    """The parameters that are only a row's columns, which an operation is free to leave."""
    port_type: str = ""
    attempt: int = 1
    earlier: Outcome = ""
    """What may have become of earlier attempts under this key."""

    async def json(self, leaving_out: Collection[str] = ()) -> bytes:
        """The parameters and the rows, as one object."""
        if not (self.rows or leaving_out):
            return msgspec.json.encode(self.parameters)
        rows = {"rows": msgspec.Raw(await self.rows.json())} if self.rows else {}
        return msgspec.json.encode(
            rows | {k: v for k, v in self.parameters.items() if k not in leaving_out}
        )


class Endpoint:
    address: str
    """It goes into messages and the store, so it holds no secret."""
    capacity: int | None = None
    """How many calls it takes at once, unless the operator says otherwise."""
    offer: Offer | None = None
    """What it can do, if that is known."""
    takes_whole_batches = False
    may_only_acknowledge = False
    """Whether a reply that is text or empty is a success with no rows or fields to give."""

    async def send(self, request: Request, handle: str) -> Any:
        """The result: a JSON value, or a `pyarrow.Table` for a request with rows.

        `handle` is empty, or names something under the address, such as an instance.
        Raises `FailedError` or `NeverSentError`.
        """
        raise NotImplementedError

    async def prepare(self) -> None:
        """Do ahead of time what the first call would have to."""

    async def close(self) -> None:
        """Let go of what it holds. No call is under way."""
