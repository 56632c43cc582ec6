"""A query that an activity or a stage sends to the warehouse. This module imports no Arrow."""

from typing import Any

from msgspec import Struct

ABSENT = b"absent"
"""A key in the metadata of an answer. Its JSON lists the cube's columns that no event has had."""


class Question(Struct, frozen=True):
    """A query: either `sql`, or a `cube` with the part of it that is wanted."""

    sql: str = ""
    """A SELECT over streams and views."""
    cube: str = ""
    """The name of a declared cube."""
    by: tuple[str, ...] = ()
    """The levels of the cube's dimensions to group by."""
    where: str = ""
    """A condition that selects cells of the cube."""
    pivot: str = ""
    """A level whose values become columns."""
    variables: dict[str, Any] = {}
    """The values of the `$` names in the query."""
