"""The routes for runs and documents."""

from typing import Annotated, Any, Literal

from msgspec import Meta

from headrace.api.declare import IDEMPOTENCY_KEY, XML, Call, NoQuery, Waited, route
from headrace.node import recovery, rules
from headrace.node.errors import RequestError
from headrace.node.trial import try_out
from headrace.schemas.diagnosis import Diagnoses
from headrace.schemas.documents import ApplyResult, CheckResult, Document, DocumentList, TrialResult
from headrace.schemas.rules import AddedRule, RuleCase
from headrace.schemas.runs import (
    AttemptList,
    Cancelled,
    Provenance,
    Resumed,
    Run,
    RunPage,
    Signalled,
    Stopped,
)
from headrace.text import Typed
from headrace_dscl.durations import parse_duration
from headrace_dscl.errors import DocumentError
from headrace_dscl.graph import Chart, chart
from headrace_dscl.values import from_text
from headrace_engine.workflow.lifecycle import Event, State

Settings = Annotated[list[str], Meta(description="Values of variables, each as name=value.")]
JsonSettings = Annotated[list[str], Meta(description="The same, as name=JSON.")]
Resets = Annotated[
    list[str], Meta(description="The ids of activities whose state may be discarded.")
]


class Submitted(Waited):
    start: bool = True
    set: Settings = []
    set_json: JsonSettings = []
    name: Annotated[str, Meta(description="For a document that has none.")] = "document"


class Tried(NoQuery):
    set: Settings = []
    set_json: JsonSettings = []
    name: Annotated[str, Meta(description="For a document that has none.")] = "document"
    since: Annotated[str | None, Meta(description="Only events at most this old, as in 7d.")] = None
    mock: Annotated[list[str], Meta(description="Answers, each as service.operation=JSON.")] = []
    limit: Annotated[int, Meta(ge=0, le=100_000, description="How many alerts to list.")] = 1000


class Rerun(Waited):
    set: Settings = []
    set_json: JsonSettings = []
    again: Annotated[list[str], Meta(description="Activities to call in any case.")] = []


class Recent(NoQuery):
    activity: str | None = None
    limit: Annotated[int, Meta(ge=1, le=1000)] = 1000


class Checked(NoQuery):
    name: Annotated[str, Meta(description="For a document that has none.")] = "document"


class Target(NoQuery):
    to: Annotated[str, Meta(description="The checkpoint.")] = "checkpoint"


class Located(NoQuery):
    activity: Annotated[str | None, Meta(description="Which rules, if it has come to several.")] = (
        None
    )


class Changed(NoQuery):
    set: Settings = []
    set_json: JsonSettings = []
    reset: Resets = []


class Applying(Changed):
    dry_run: bool = False


class Listed(NoQuery):
    name: str | None = None
    state: State | None = None
    parent: Annotated[str | None, Meta(description="Only those that this run has started.")] = None
    before: Annotated[str | None, Meta(description="The `next` of the page before.")] = None
    limit: Annotated[int, Meta(ge=1, le=1000)] = 100


class OfDocument(NoQuery):
    name: str = ""


class Many(NoQuery):
    name: str | None = None
    state: Literal["failed", "stopped"] = "failed"


class Shown(NoQuery):
    previous: Annotated[bool, Meta(description="As it was before its last change.")] = False
    physical: Annotated[bool, Meta(description="With the endpoints that would be chosen now.")] = (
        False
    )


def _values(query: Submitted | Changed | Tried | Rerun) -> dict[str, Any]:
    for text in *query.set, *query.set_json:
        if "=" not in text:
            raise RequestError(f"set takes name=value, not {text!r}")
    typed = {name: Typed(value) for name, _, value in (text.partition("=") for text in query.set)}
    return typed | {
        name: from_text(value, "json")
        for name, _, value in (text.partition("=") for text in query.set_json)
    }


@route(
    "POST",
    "/v1/runs",
    "operate",
    query=Submitted,
    body=(XML,),
    status=201,
    headers=(IDEMPOTENCY_KEY,),
    returns=Run,
)
async def submit_run(call: Call) -> Any:
    """Make a run of the document in the body."""
    query: Submitted = call.query
    return await call.node.submit(
        call.body,
        _values(query),
        start=query.start,
        key=call.headers.get(IDEMPOTENCY_KEY.name),
        name=query.name,
        wait_s=query.wait_s,
    )


@route("GET", "/v1/runs", "read", query=Listed, returns=RunPage)
async def list_runs(call: Call) -> Any:
    """A page of runs, newest first."""
    return await call.node.listing(
        call.query.name, call.query.state, call.query.before, call.query.limit, call.query.parent
    )


@route("POST", "/v1/resume", "operate", query=Many, returns=Resumed)
async def resume_runs(call: Call) -> Any:
    """Resume every run in a state."""
    return {"resumed": await call.node.command_all("resume", call.query.name, (call.query.state,))}


@route("POST", "/v1/cancel", "operate", query=Many, returns=Cancelled)
async def cancel_runs(call: Call) -> Any:
    """Cancel every run in a state."""
    return {
        "cancelled": await call.node.command_all("cancel", call.query.name, (call.query.state,))
    }


@route("POST", "/v1/stop", "operate", query=OfDocument, returns=Stopped)
async def stop_runs(call: Call) -> Any:
    """Stop every run of a document."""
    return {"stopped": await call.node.command_all("stop", call.query.name, ("running", "waiting"))}


@route("GET", "/v1/runs/{id}", "read", query=Waited, returns=Run)
async def get_run(call: Call) -> Any:
    """A run, with its variables as they are now."""
    return await call.node.run(call.path["id"], call.query.wait_s)


def _command(event: Event) -> None:
    async def command(call: Call) -> Any:
        wait_s = call.query.wait_s
        run = await call.node.command(call.path["id"], event)
        return await call.node.run(run["id"], wait_s) if wait_s else run

    command.__name__ = f"{event}_run"
    command.__doc__ = f"{event.title()} a run."
    route("POST", f"/v1/runs/{{id}}/{event}", "operate", query=Waited, returns=Run)(command)


for _event in ("start", "stop", "resume", "cancel"):
    _command(_event)


@route(
    "POST",
    "/v1/runs/{id}/signals/{name}",
    "signal",
    body=Any,
    headers=(IDEMPOTENCY_KEY,),
    returns=Signalled,
)
async def signal_run(call: Call) -> Any:
    """Send a signal, whose value is the body."""
    run_id = await call.node.signal(
        call.path["id"], call.path["name"], call.body, key=call.headers.get(IDEMPOTENCY_KEY.name)
    )
    return {"run": run_id}


@route(
    "POST",
    "/v1/runs/{id}/exceptions/{name}",
    "signal",
    body=Any,
    headers=(IDEMPOTENCY_KEY,),
    returns=Signalled,
)
async def raise_exception(call: Call) -> Any:
    """Raise an exception of the kind external, whose value is the body."""
    key = call.headers.get(IDEMPOTENCY_KEY.name)
    return {
        "run": await call.node.raise_exception(
            call.path["id"], call.path["name"], call.body, key=key
        )
    }


@route("POST", "/v1/runs/{id}/rollback", "operate", query=Target, returns=Run)
async def roll_back_run(call: Call) -> Any:
    """Put a stopped or failed run back to a checkpoint."""
    return await recovery.roll_back(call.node, call.path["id"], call.query.to)


@route(
    "POST",
    "/v1/runs/{id}/rerun",
    "operate",
    query=Rerun,
    body=(XML,),
    status=201,
    body_is_optional=True,
    returns=Run,
)
async def rerun(call: Call) -> Any:
    """Make a new run, of the document in the body if any, that reuses each result whose inputs are unchanged."""
    query, wait_s = call.query, call.query.wait_s
    run_id = await recovery.rerun(
        call.node, call.path["id"], call.body, _values(query), query.again
    )
    return await call.node.run(run_id, wait_s)


@route("GET", "/v1/runs/{id}/diagnosis", "read", returns=Diagnoses)
async def diagnose_run(call: Call) -> Any:
    """What may have caused a run's trouble, likeliest first."""
    return await call.node.why.run(call.path["id"])


@route("GET", "/v1/runs/{id}/provenance", "read", returns=Provenance)
async def get_provenance(call: Call) -> Any:
    """For each variable: the activity, the inputs and the endpoint that its value came from."""
    return {"variables": await recovery.provenance(call.node, call.path["id"])}


@route("GET", "/v1/runs/{id}/case", "read", query=Located, returns=RuleCase)
async def get_case(call: Call) -> Any:
    """The case that a run has put to its rules, and how it differs from the nearest cornerstone."""
    return await rules.describe(call.node, call.path["id"], call.query.activity)


@route(
    "POST",
    "/v1/runs/{id}/rules",
    "operate",
    query=Located,
    body=rules.NewRule,
    status=201,
    returns=AddedRule,
)
async def add_rule(call: Call) -> Any:
    """Add a rule for that case to the document, and let the run go on."""
    return await rules.add(call.node, call.path["id"], call.query.activity, call.body)


@route("DELETE", "/v1/documents/{name}/rules/{id}", "operate", status=204)
async def delete_rule(call: Call) -> Any:
    """Take back a rule that was added. Runs that have it keep it."""
    rules.forget(call.node, call.path["name"], call.path["id"])


@route("GET", "/v1/runs/{id}/attempts", "read", query=Recent, returns=AttemptList)
async def list_attempts(call: Call) -> Any:
    """A run's latest calls, and its handlers' latest steps, oldest first."""
    activity, limit = call.query.activity, call.query.limit
    async with call.node.runs.hold(call.path["id"]) as run:
        steps = [
            step for step in run.history.handler_steps() if activity in (None, step["activity"])
        ]
    return {
        "attempts": await call.node.history(run.id, activity, limit),
        "handling": steps[-limit:],
    }


@route("GET", "/v1/runs/{id}/graph", "read", returns=Chart)
async def get_run_graph(call: Call) -> Any:
    """A run's activity network."""
    async with call.node.runs.hold(call.path["id"]) as run:
        return chart(run.network)


@route("POST", "/v1/check", "read", query=Checked, body=(XML,), returns=CheckResult)
async def check_document(call: Call) -> Any:
    """The problems of the document in the body, or else its name, variables and activity network."""
    try:
        network = await call.node.check(call.body, call.query.name)
    except DocumentError as error:
        return {"problems": error.problems}
    variables = list(network.document.declared)
    return {"problems": [], "name": network.name, "variables": variables, "graph": chart(network)}


@route("GET", "/v1/runs/{id}/document", "read", query=Shown, answers=XML)
async def get_run_document(call: Call) -> Any:
    """A run's document."""
    if call.query.previous:
        return await recovery.previous_document(call.node, call.path["id"])
    return await call.node.source(call.path["id"], call.query.physical)


@route(
    "PUT",
    "/v1/runs/{id}/document",
    "operate",
    query=Changed,
    body=(XML,),
    body_is_optional=True,
    returns=Run,
)
async def change_run_document(call: Call) -> Any:
    """Change the document, or with no body only the values, of a run that is not running."""
    return await call.node.change(call.path["id"], call.body, _values(call.query), call.query.reset)


@route(
    "PUT",
    "/v1/documents/{name}",
    "operate",
    query=Applying,
    body=(XML,),
    returns=ApplyResult,
)
async def apply_document(call: Call) -> Any:
    """Make this the document of that name: start it, schedule it, or change its run."""
    query: Applying = call.query
    return await call.node.apply(
        call.path["name"], call.body, _values(query), reset=query.reset, dry_run=query.dry_run
    )


@route("POST", "/v1/trials", "read", query=Tried, body=(XML,), returns=TrialResult)
async def try_document(call: Call) -> Any:
    """The alerts that the document in the body would have raised on the stored past."""
    query: Tried = call.query
    network = call.node.engine.compile(call.body, query.name)
    since_s = parse_duration(query.since) if query.since else None
    return await try_out(call.node, network, _values(query), since_s, query.mock, query.limit)


@route("GET", "/v1/documents", "read", returns=DocumentList)
async def list_documents(call: Call) -> Any:
    """The documents that have been applied."""
    return {"documents": call.node.documents.listing()}


@route("GET", "/v1/documents/{name}", "read", returns=Document)
async def get_document(call: Call) -> Any:
    """A document as it was applied, with its values."""
    return call.node.documents.find(call.path["name"])


@route("DELETE", "/v1/documents/{name}", "operate", status=204)
async def delete_document(call: Call) -> Any:
    """Forget a document and its schedule. Its runs go on."""
    call.node.documents.remove(call.path["name"])
