"""The request that a call carries, and the interface that every transport implements."""

from collections.abc import Collection
from typing import Any, Literal, Protocol

import msgspec
from msgspec import Struct

from headrace_broker.faults import Outcome
from headrace_broker.signatures import Offer
from headrace_dscl import decimals

Verb = Literal["invoke", "create", "query", "destroy"]
REPLY_BYTES_MAX = 64 * 2**20


class Rows(Protocol):
    """A batch of rows, available in the two forms that services take."""

    @property
    def table(self) -> Any:
        """The rows as a `pyarrow.Table`."""

    async def json(self) -> bytes:
        """Return the rows as a JSON array of objects."""


class Request(Struct, gc=False):
    """What a call asks of a service, whichever transport carries it."""

    verb: Verb
    operation: str
    """The operation to invoke, or the data element to query."""
    parameters: dict[str, Any]
    key: str
    """The idempotency key. Every repeat of this request has the same key."""
    trace: str
    """The W3C trace id: 32 hex digits that all calls of a run share."""
    rows: Rows | None = None
    """A stage's batch, which is sent as the parameter `rows`."""
    columns: Collection[str] = ()
    """The parameters that come from a row's columns. An operation need not accept them.

    One that this row lacks is not among `parameters`. It is null to an operation that requires it.
    """
    port_type: str = ""
    attempt: int = 1
    earlier: Outcome = ""
    """What may have become of earlier attempts under this key."""

    async def json(self, leaving_out: Collection[str] = ()) -> bytes:
        """Return the parameters and the rows as one JSON object."""
        if not (self.rows or leaving_out):
            return decimals.encode(self.parameters)
        rows = {"rows": msgspec.Raw(await self.rows.json())} if self.rows else {}
        return decimals.encode(
            rows | {k: v for k, v in self.parameters.items() if k not in leaving_out}
        )


class Endpoint:
    """One address at which a service can be called. Each transport is a subclass."""

    address: str
    """The address appears in messages and in the store, so it must hold no secret."""
    capacity: int | None = None
    """How many calls it takes at once, unless the operator says otherwise."""
    offer: Offer | None = None
    """Its operations and their signatures, if they are known."""
    takes_whole_batches = False
    may_only_acknowledge = False
    """Whether a reply that is text or empty is a success with no rows or fields to give."""

    async def send(self, request: Request, handle: str) -> Any:
        """Send a request. Return a JSON value, or for a request with rows possibly a
        `pyarrow.Table`.

        `handle` is empty, or names something under the address, such as an instance. Raises
        `FailedError` or `NeverSentError`.
        """
        raise NotImplementedError

    async def prepare(self) -> None:
        """Do the setup that the first call would otherwise wait for, such as loading a WSDL."""

    async def close(self) -> None:
        """Release the endpoint's connections and other resources. No call is in flight."""
