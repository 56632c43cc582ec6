"""The WebSocket protocol between Headrace and a host (`headrace host`).

A frame is a MessagePack array of calls, or of replies. Many calls are in flight on one connection,
and a reply names its call by id. The structs are encoded by position, so their fields must keep
their order.
"""

import asyncio
from contextlib import suppress
from typing import Any, Literal, Protocol

import aiohttp
import msgspec
from msgspec import Struct

from headrace_broker.calls import Verb
from headrace_broker.faults import Fault
from headrace_broker.signatures import Offer

PATH = "/.headrace/calls"
PROTOCOL = "headrace.1"
POOL_FILE = "HEADRACE_POOL_FILE"
"""A host that a pool has started writes its `Kit` to the file that this variable names."""
BODY_BYTES_MAX = 256 * 2**20
FRAME_BYTES_MAX = BODY_BYTES_MAX + 4 * 2**20
_FRAME_BYTES = 2**20
"""A frame takes no more messages once it is this large."""
_OVERHEAD_BYTES = 256
GOODBYE = 0
"""A reply with this id says that the host is draining: finish, and close."""


class Kit(Struct, forbid_unknown_fields=True):
    """What a host says of itself when it registers."""

    token: str
    """The bearer token that the host requires. It makes a new token each time that it starts."""
    offer: Offer
    websocket: bool = True


class Call(Struct, array_like=True, gc=False):
    """A request on the wire, or with the verb `cancel` the cancellation of an earlier one."""

    id: int
    verb: Verb | Literal["cancel"]
    operation: str = ""
    handle: str = ""
    key: str = ""
    trace: str = ""
    attempt: int = 1
    columns: tuple[str, ...] = ()
    json: bytes = b"{}"
    """The parameters."""
    arrow: memoryview | None = None
    """The rows as Arrow, unless they are among the parameters."""


class Reply(Struct, array_like=True, gc=False):
    """The answer to a `Call`: a result as JSON or Arrow, a fault, or why the call was not run."""

    id: int
    json: bytes = b"null"
    arrow: memoryview | None = None
    fault: Fault | None = None
    never_sent: str = ""


decode_calls = msgspec.msgpack.Decoder(list[Call]).decode
decode_replies = msgspec.msgpack.Decoder(list[Reply]).decode
_encode = msgspec.msgpack.Encoder().encode


def size_of(message: Call | Reply) -> int:
    """Return the size of a message's payload in bytes."""
    return len(message.json) + len(message.arrow or b"")


def pack(table: Any) -> memoryview:
    """Encode a table as an Arrow IPC stream. Compression would cost more than a LAN saves."""
    import pyarrow as pa

    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return memoryview(sink.getvalue())


def unpack(data: memoryview) -> Any:
    """Decode the Arrow IPC stream that `pack` made."""
    import pyarrow as pa

    # Arrow computes only on aligned memory, and a frame puts it anywhere.
    aligned = pa.allocate_buffer(len(data))
    memoryview(aligned).cast("B")[:] = data
    return pa.ipc.open_stream(aligned).read_all()


class Socket(Protocol):
    """The sending side of a client's or a server's WebSocket."""

    async def send_bytes(self, data: bytes) -> None: ...


class SendBuffer[M: (Call, Reply)]:
    """Messages that wait to be sent. Those added in one pass of the event loop share a frame."""

    def __init__(self) -> None:
        self.unsent: dict[int, M] = {}
        self._filled = asyncio.Event()

    def put(self, message: M) -> None:
        self.unsent[message.id] = message
        self._filled.set()

    async def send_to(self, socket: Socket) -> None:
        """Send until the connection breaks, which its reader will find."""
        with suppress(aiohttp.ClientError, ConnectionError):
            while True:
                await self._filled.wait()
                frame: list[M] = []
                size = 0
                for message in self.unsent.values():
                    frame.append(message)
                    size += size_of(message) + _OVERHEAD_BYTES
                    if size >= _FRAME_BYTES:
                        break
                for message in frame:
                    del self.unsent[message.id]
                if not self.unsent:
                    self._filled.clear()
                await socket.send_bytes(_encode(frame))
