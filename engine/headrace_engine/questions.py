"""What runs ask of the warehouse, which is a floor above."""

from typing import TYPE_CHECKING, Any, Protocol

from msgspec import Struct

if TYPE_CHECKING:
    from headrace_dscl.elements.document import Stream
    from headrace_engine.workflow.context import Context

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


class Answers(Protocol):
    def declaration(self, name: str, context: "Context") -> "Stream | None":
        """Of a stream: the run's own, or else the latest."""

    async def rows(self, question: Question, context: "Context") -> Any:
        """A `pyarrow.Table` with no hidden columns. Raises `FailedError`."""

    async def view(self, name: str, context: "Context") -> Any:
        """All of a view, as it lately was: the same table until it changes."""
