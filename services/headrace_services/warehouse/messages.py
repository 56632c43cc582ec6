"""The protocol between the warehouse and a query worker: MessagePack over a pipe.

1. The warehouse sends an `Allowance`, and then a `Request`.
2. The worker replies with `Needs`: the streams and tables that the query reads.
3. The warehouse sends a `Source` for each of those that the worker lacks in its current version.
   Or it sends None to withdraw the request, and the answer has no parts.
4. The worker sends the answer in parts, as bytes, and then None.

In place of any of its messages the worker may send a `Refusal`, which ends the exchange.
"""

from decimal import Decimal
from typing import Annotated, Literal

from msgspec import Meta, Struct, msgpack

from headrace_dscl.durations import parse_duration
from headrace_dscl.errors import InvalidError
from headrace_engine.questions import Question

Format = Literal["json", "jsonl", "csv", "parquet", "arrow"]


class Limits(Struct, frozen=True, forbid_unknown_fields=True):
    """The limits on each query: `[query]` in headrace.toml."""

    timeout: str = "60s"
    memory_mib: Annotated[int, Meta(ge=128)] = 1024
    rows: Annotated[int, Meta(ge=1)] = 100_000_000

    def __post_init__(self) -> None:
        try:
            if not 0 < self.timeout_s <= 86_400:
                raise ValueError("timeout must be above 0, and at most a day")
        except InvalidError as error:
            raise ValueError(f"{error}; {error.hint}") from None

    @property
    def timeout_s(self) -> float:
        return parse_duration(self.timeout)


class CubePlan(Struct, frozen=True):
    """A `<cube>` as plain values, in which form it is stored and sent to a worker."""

    source: str
    columns: tuple[str, ...]
    """The source's columns that are levels as they are."""
    times: tuple[tuple[str, str, str], ...]
    """For each time dimension: its column, its time zone, and the prefix of its levels' names."""
    measures: tuple[tuple[str, str], ...]
    """For each measure: its name and its expression."""
    levels: tuple[str, ...]
    """The names of all levels, including those of time."""


class Allowance(Struct, frozen=True):
    """What a worker may use for one query."""

    memory_bytes: int
    spill_bytes: int
    answer_bytes: int | None
    """If the answer is larger, the worker refuses in place of the part that would pass this."""


class Request(Struct, frozen=True):
    """A query for a worker to answer, with the definitions that it may refer to."""

    question: Question
    format: Format
    cube: CubePlan | None
    views: dict[str, str]
    """The SQL of each view, by its name."""
    names: list[str]
    """The names of all streams and tables."""


class Needs(Struct, frozen=True, tag=True):
    """The streams and tables that a worker must have to answer a request."""

    versions: dict[str, str]
    """For each of them, the version that the worker has already, or the empty string."""


class Refusal(Struct, frozen=True, tag=True):
    """Why a query has failed. The warehouse raises it as an `InvalidError`."""

    message: str
    hint: str
    lacks: Literal["memory", "disk", "answer_bytes"] | None = None
    """What it has run out of, if that is why. The warehouse then words the error."""


# MessagePack has no decimals, so a variable that is one travels as an extension.
encode = msgpack.Encoder(decimal_format=lambda number: msgpack.Ext(1, str(number).encode())).encode
decode_request = msgpack.Decoder(
    Request, ext_hook=lambda _, data: Decimal(str(data, "ascii"))
).decode
