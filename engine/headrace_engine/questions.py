"""A query that an activity or a stage sends to the warehouse."""

from typing import Any

from msgspec import Struct

ABSENT = b"absent"
"""In an answer's metadata, as JSON: the columns that a cube names and no event has had."""


class Question(Struct, frozen=True):
    """A SELECT, or else some of a cube's cells."""

    sql: str = ""
    cube: str = ""
    by: tuple[str, ...] = ()
    where: str = ""
    pivot: str = ""
    variables: dict[str, Any] = {}
