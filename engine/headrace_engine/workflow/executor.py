"""Takes a running run through its activities, and turns the result into its next state."""

import traceback
from functools import partial

from headrace_broker.faults import FailedError, Fault
from headrace_engine.fair_queue import Account
from headrace_engine.storage import StoreError
from headrace_engine.storage.keys import RunKey
from headrace_engine.tasks import HaltedError, Scope
from headrace_engine.workers import ACCOUNT
from headrace_engine.workflow import checkpoints, child_runs
from headrace_engine.workflow.context import Context, Environment
from headrace_engine.workflow.instances import destroy_leftovers
from headrace_engine.workflow.interpreter import execute
from headrace_engine.workflow.lifecycle import Event, State
from headrace_engine.workflow.quarantine import WholeRun
from headrace_engine.workflow.run import Ending, Run


async def execute_run(run: Run, environment: Environment) -> None:
    """Execute a run from its position until it ends, fails, stops or is parked."""
    ACCOUNT.set(Account())
    event: Event = "halt"
    if not run.is_ending:
        event = await _execute_composition(run, environment)
    if ending := run.tree.get(RunKey.ENDING, Ending):
        event = _apply_ending(run, ending)
    if run.fault:
        run.tree.set(RunKey.FAILED_AT, run.engine.now())
    run.advance(event)


async def clean_up(run: Run, environment: Environment) -> None:
    """Free what a cancelled run holds: its keyed state and its instances. It is safe to repeat."""
    run.engine.journal.clear_keyed_state(run.id)
    await child_runs.start_due(run, environment.supervisor)
    run.scope = Scope()
    await destroy_leftovers(_root_context(run, environment))


async def _execute_composition(run: Run, environment: Environment) -> Event:
    try:
        amended = environment.rulebook.amended(run.network)
        if amended is not run.network:
            run.adopt(amended, {})
        context = _root_context(run, environment).framed(is_resumed=run.was_interrupted)
        run.was_interrupted = False
        await run.engine.crash_guard.watch(WholeRun(run), partial(_execute_to_end, context))
        return "finish"
    except HaltedError:
        return "halt" if run.state is State.STOPPING else "park"
    except FailedError as error:
        run.fault = error.fault
    except StoreError:
        raise
    except Exception as error:  # One run's fault must not end the others.
        run.fault = _internal_fault(error)
    return "fail"


async def _execute_to_end(context: Context) -> None:
    run = context.run
    environment = context.environment
    await child_runs.start_due(run, environment.supervisor)
    await execute(run.network.document.composition, context)
    await child_runs.start_due(run, environment.supervisor)
    await destroy_leftovers(_root_context(run, environment))


def _apply_ending(run: Run, ending: Ending) -> Event:
    """Carry out a handler's decision, and return the event that completes it."""
    run.tree.drop(RunKey.ENDING)
    run.fault = ending.cause
    if ending.checkpoint and ending.checkpoint in checkpoints.names(run):
        checkpoints.restore(ending.checkpoint, run)
    if ending.event == "cancel":
        return "cancel"
    if run.state is State.RUNNING:
        run.advance("stop")
    return "halt"


def _internal_fault(error: Exception) -> Fault:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return Fault(
        "error",
        f"{type(error).__name__}: {error}",
        f"a fault in Headrace or a stage, at {frame.filename}:{frame.lineno}",
        activity="composition",
    )


def _root_context(run: Run, environment: Environment) -> Context:
    return Context(run, environment, run.scope, run.tree, run.variables, (run.tree,))
