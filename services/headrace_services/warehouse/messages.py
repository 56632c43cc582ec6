"""What passes between the warehouse and a worker.

To a `Request` the worker says what it `Needs`, gets a `Source` for each, and then sends the answer
in parts, as bytes. None ends it, and an `InvalidError`'s two texts end it at any point.
"""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from headrace_dscl.durations import parse_duration
from headrace_dscl.errors import InvalidError
from headrace_engine.questions import Question

Format = Literal["json", "jsonl", "csv", "parquet", "arrow"]


class Limits(Struct, frozen=True, forbid_unknown_fields=True):
    """Of one query."""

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
    source: str
    columns: tuple[str, ...]
    times: tuple[tuple[str, str, str], ...]
    """Each with its zone and its prefix."""
    measures: tuple[tuple[str, str], ...]
    levels: tuple[str, ...]


class Request(Struct, frozen=True):
    question: Question
    format: Format
    cube: CubePlan | None
    views: dict[str, str]
    names: list[str]
    """Of the streams and the tables."""


class Needs(Struct, frozen=True, tag=True):
    versions: dict[str, str]
    """By name: the version that it has, if any."""


class Refusal(Struct, frozen=True, tag=True):
    message: str
    hint: str
