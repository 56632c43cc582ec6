"""Running one of the document's workflows, for a call or as an alternative."""

from collections.abc import Mapping
from typing import Any, Protocol

from msgspec.structs import replace

from headrace_broker.faults import FailedError, failed
from headrace_dscl.elements.activities import Activity, Call
from headrace_engine.context import Context
from headrace_engine.control.position import ENTERED, INSIDE, INSTEAD, forget_workflow
from headrace_engine.control.services import INSTANCE
from headrace_engine.variables import Variables

DEPTH_MAX = 40


class Execute(Protocol):
    """Runs an activity. Blocks are handed it, as it is they that it runs."""

    async def __call__(
        self, activity: Activity, context: Context, with_handlers: bool = True
    ) -> None: ...


async def call(activity: Call, context: Context, execute: Execute) -> None:
    key = INSIDE + activity.id
    inner = _enter(activity.workflow, key, context)
    if ENTERED not in inner.place.values:
        _give(await context.parameters(activity.parameters), inner)
    await execute(context.run.network.workflows[activity.workflow].composition, inner)
    for result in activity.results:
        context.variables.set(
            result.variable, inner.variables.get(result.source or result.variable)
        )
    _leave(key, context)


async def instead(
    workflow: str, of: str, inputs: Mapping[str, Any], context: Context, execute: Execute
) -> dict[str, Any]:
    """Run a workflow with its own handlers off (rule 6.1), and give its variables."""
    if workflow not in context.run.network.workflows:
        raise failed("unavailable", f"the document has no workflow {workflow!r}")
    key = f"{INSTEAD}{workflow} {of}"
    inner = _enter(workflow, key, context)
    try:
        if ENTERED not in inner.place.values:
            _give(
                {name: inputs[name] for name in inner.variables.declared if name in inputs}, inner
            )
        await execute(
            context.run.network.workflows[workflow].composition, inner, with_handlers=False
        )
    except FailedError:
        forget_workflow(workflow, key, context.place, context.run.network)
        raise
    outputs = inner.variables.all()
    _leave(key, context)
    return outputs


def _enter(workflow: str, key: str, context: Context) -> Context:
    if len(context.instances) > DEPTH_MAX:
        raise failed(
            "error", f"workflows call each other more than {DEPTH_MAX} deep", "use a <loop>"
        )
    place = context.place.child(key)
    variables = Variables(context.run, place, context.run.network.workflows[workflow].declared)
    return replace(context, place=place, variables=variables, instances=(*context.instances, place))


def _give(inputs: Mapping[str, Any], inner: Context) -> None:
    inner.variables.reset()
    for name, value in inputs.items():
        inner.variables.set(name, value)
    inner.place.set(ENTERED, True)


def _leave(key: str, context: Context) -> None:
    """The caller inherits the instances that the workflow has made."""
    place = context.place.child(key)
    for name in place.values:
        if name.startswith(INSTANCE):
            context.instances[-1].set(name, place.get(name, str))
    context.place.drop(key)
