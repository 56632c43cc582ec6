"""Runs one of the document's workflows, for a `<call>` or as a fallback.

The workflow runs inside the caller's run. Its position and its variables are in a branch of the
caller's state tree, which is dropped when the workflow has finished.
"""

from collections.abc import Mapping
from typing import Any, Protocol

from msgspec.structs import replace

from headrace_broker.faults import FailedError, failed
from headrace_dscl.elements.activities import Activity, Call
from headrace_dscl.elements.handlers import CallTerm
from headrace_dscl.elements.parameters import Parameter
from headrace_dscl.expressions.evaluate import Lookup
from headrace_engine.storage.keys import ScopeKey, StepKey
from headrace_engine.workflow.context import Context
from headrace_engine.workflow.position import reset_workflow
from headrace_engine.workflow.variables import Provenance, Variables

DEPTH_MAX = 40


class Execute(Protocol):
    """The interpreter's `execute`. It is passed to blocks, which cannot import the interpreter."""

    async def __call__(
        self, activity: Activity, context: Context, with_handlers: bool = True
    ) -> None: ...


async def call(
    call: Call | CallTerm,
    key: str,
    context: Context,
    execute: Execute,
    lookup: Lookup | None = None,
) -> None:
    """Run a workflow in the branch `key`, and copy its results to the caller's variables."""
    caller = key.partition(":")[2]
    inner = _enter(call.workflow, key, context)
    if ScopeKey.ENTERED not in inner.tree.values:
        _set_inputs(await context.parameters(call.parameters, lookup), inner)
        for parameter in call.parameters:
            if provenance := _provenance_of(parameter, caller, context.variables):
                inner.variables.set(parameter.key, inner.variables.get(parameter.key), provenance)
    await execute(context.run.network.workflows[call.workflow].composition, inner)
    for result in call.results:
        source = result.source or result.variable
        provenance = inner.variables.provenance(source) or Provenance(caller)
        context.variables.set(result.variable, inner.variables.get(source), provenance)
    _leave(key, context)


def _provenance_of(parameter: Parameter, call: str, variables: Variables) -> Provenance | None:
    """Return the origin of a parameter's value: the call if it computes it, or else the variable's."""
    if parameter.expr and parameter.expr.tree.op not in ("name", "variable"):
        return Provenance(call, variables.inputs_of(parameter.expr))
    return variables.provenance(parameter.expr.tree.value if parameter.expr else parameter.variable)


async def run_as_fallback(
    workflow: str, activity: str, inputs: Mapping[str, Any], context: Context, execute: Execute
) -> tuple[dict[str, Any], dict[str, Provenance | None]]:
    """Run a workflow as an activity's fallback, with the workflow's own handlers off (rule 6.1).

    Return the workflow's variables, and the provenance of each.
    """
    if workflow not in context.run.network.workflows:
        raise failed("unavailable", f"the document has no workflow {workflow!r}")
    key = f"{StepKey.INSTEAD}{workflow} {activity}"
    inner = _enter(workflow, key, context)
    try:
        if ScopeKey.ENTERED not in inner.tree.values:
            _set_inputs(
                {name: inputs[name] for name in inner.variables.declared if name in inputs}, inner
            )
        await execute(
            context.run.network.workflows[workflow].composition, inner, with_handlers=False
        )
    except FailedError:
        reset_workflow(workflow, key, context.tree, context.run.network)
        raise
    outputs = inner.variables.all()
    provenances = {name: inner.variables.provenance(name) for name in outputs}
    _leave(key, context)
    return outputs, provenances


def _enter(workflow: str, key: str, context: Context) -> Context:
    if len(context.instances) > DEPTH_MAX:
        raise failed(
            "error", f"workflows call each other more than {DEPTH_MAX} deep", "use a <loop>"
        )
    tree = context.tree.child(key)
    variables = Variables(context.run, tree, context.run.network.workflows[workflow].declared)
    return replace(context, tree=tree, variables=variables, instances=(*context.instances, tree))


def _set_inputs(inputs: Mapping[str, Any], inner: Context) -> None:
    inner.variables.reset()
    for name, value in inputs.items():
        inner.variables.set(name, value)
    inner.tree.set(ScopeKey.ENTERED, True)


def _leave(key: str, context: Context) -> None:
    """Drop a finished workflow's branch. The caller inherits the instances that it has created."""
    tree = context.tree.child(key)
    for name in tree.values:
        if name.startswith(ScopeKey.INSTANCE):
            context.instances[-1].set(name, tree.get(name, str))
    context.tree.drop(key)
