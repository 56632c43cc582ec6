"""What a run asks of the floors above it. They implement these protocols, and are passed down."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, Literal, Protocol

from headrace_dscl.elements.document import Stream
from headrace_dscl.network import Network
from headrace_engine.questions import Question
from headrace_engine.stages import Child
from headrace_engine.tasks import Scope
from headrace_engine.workflow.alerting import Retirement
from headrace_engine.workflow.run import Run


class Supervisor(Protocol):
    """The scheduler, as a run sees it. What it does commits with the caller's transaction."""

    def start_children(self, parent: Run, stage: str, children: Sequence[Child]) -> None:
        """Create and start the runs that a `<start>` stage has asked for."""

    def end_siblings(self, run: Run, event: Literal["stop", "cancel"]) -> None:
        """Stop or cancel all other runs of the same document, for a handler with `scope="all"`."""


class AlertSink(Protocol):
    """The alert manager, as a run sees it. What it does commits with the caller's transaction."""

    def retire(self, which: Retirement) -> None:
        """Resolve the alerts whose rule has ended."""

    def notify(self, event: dict[str, Any], document: str, destinations: Sequence[str]) -> None:
        """Send an event made by `alerting.notice`."""


class Requester(Protocol):
    """The activity or stage on whose behalf a query runs or a table is read."""

    @property
    def network(self) -> Network:
        """The document of its run."""

    @property
    def scope(self) -> Scope:
        """Halts when the requester no longer wants to wait."""

    def waiting(self, kind: str, name: str, reason: str = "") -> AbstractContextManager[None]:
        """Show its run as waiting while the block lasts."""


class QueryService(Protocol):
    """The warehouse, as a run sees it."""

    def declaration(self, name: str, requester: Requester) -> Stream | None:
        """Return a stream's declaration: that in the requester's document, or else the latest."""

    async def rows(self, question: Question, requester: Requester) -> Any:
        """Return a `pyarrow.Table` with no hidden columns, or raise `FailedError`."""

    async def view(self, name: str, requester: Requester) -> Any:
        """Return all rows of a view, as it lately was. It is the same table until they change."""
