"""Loads a run for the scheduler, and sets aside a run that cannot be loaded."""

import msgspec

from headrace_broker.faults import Fault
from headrace_dscl.errors import DocumentError
from headrace_engine.engine import Engine
from headrace_engine.runtime.repository import RunRepository, UnloadableError
from headrace_engine.storage import RunRecord
from headrace_engine.workflow.lifecycle import ACTIVE, EXECUTING, ConflictError, State
from headrace_engine.workflow.quarantine import ISOLATED_HINT
from headrace_engine.workflow.run import Run


async def load_run(engine: Engine, repository: RunRepository, record: RunRecord) -> Run:
    """Raises `ConflictError` if its document no longer compiles, or loading it is isolated."""
    try:
        return await repository.load(record)
    except DocumentError as error:
        # A stage's package may have been removed. The run can be resumed once that is back.
        await _set_aside(engine, record, State.FAILED, str(error))
        raise ConflictError(
            f"the document of run {record.id} no longer compiles: {error}"
        ) from None
    except UnloadableError as error:
        hint = ISOLATED_HINT if record.state in ACTIVE else ""
        await _set_aside(engine, record, State.STOPPED, str(error), hint)
        raise


async def _set_aside(
    engine: Engine, record: RunRecord, state: State, message: str, hint: str = ""
) -> None:
    if record.state in (*EXECUTING, State.WAITING):
        fault = msgspec.json.encode(Fault("error", message, hint, activity="composition"))
        at_rest = record._replace(state=state.value, fault=fault, wake=None)
        engine.journal.changes.runs[record.id] = at_rest
        await engine.journal.durable()
