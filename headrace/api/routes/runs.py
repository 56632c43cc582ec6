"""The routes for runs and documents."""

from typing import Annotated, Any, Literal

from msgspec import Meta

from headrace.api.declare import IDEMPOTENCY_KEY, XML, Call, Query, WaitQuery, route
from headrace.node import rules
from headrace.node.errors import RequestError
from headrace.node.trial import try_out
from headrace.schemas.documents import ApplyResult, CheckResult, Document, DocumentList, TrialResult
from headrace.schemas.rules import AddedRule, RuleCase
from headrace.schemas.runs import (
    AttemptList,
    Cancelled,
    Provenance,
    Resumed,
    RunPage,
    Signalled,
    Stopped,
)
from headrace.text import UnparsedValue
from headrace_dscl.durations import parse_duration
from headrace_dscl.errors import DocumentError
from headrace_dscl.graph import Chart, chart
from headrace_dscl.values import from_text
from headrace_engine.workflow.lifecycle import Event, State
from headrace_engine.workflow.view import RunView
from headrace_services.diagnosis.answer import Diagnoses

Settings = Annotated[list[str], Meta(description="Values of variables, each as name=value.")]
JsonSettings = Annotated[list[str], Meta(description="The same, as name=JSON.")]
Resets = Annotated[
    list[str], Meta(description="The ids of activities whose state may be discarded.")
]
Shortens = Annotated[list[str], Meta(description="The streams whose retention may be shortened.")]
Force = Annotated[bool, Meta(description="Go ahead even if a pipeline's output would double.")]


class SubmitQuery(WaitQuery):
    """The parameters of submitting a document."""

    shorten: Shortens = []
    force: Force = False
    start: bool = True
    set: Settings = []
    set_json: JsonSettings = []
    name: Annotated[str | None, Meta(description="For a document that has none.")] = None


class CommandQuery(WaitQuery):
    """The parameters of starting or resuming a run."""

    force: Force = False


class TrialQuery(Query):
    """The parameters of a trial."""

    set: Settings = []
    set_json: JsonSettings = []
    name: Annotated[str, Meta(description="For a document that has none.")] = "document"
    since: Annotated[str | None, Meta(description="Only events at most this old, as in 7d.")] = None
    mock: Annotated[list[str], Meta(description="Answers, each as service.operation=JSON.")] = []
    limit: Annotated[int, Meta(ge=0, le=100_000, description="How many alerts to list.")] = 1000


class RerunQuery(WaitQuery):
    """The parameters of a rerun."""

    set: Settings = []
    set_json: JsonSettings = []
    again: Annotated[list[str], Meta(description="Activities to call in any case.")] = []
    force: Force = False


class AttemptsQuery(Query):
    """The parameters of listing a run's attempts."""

    activity: str | None = None
    limit: Annotated[int, Meta(ge=1, le=1000)] = 1000


class CheckQuery(Query):
    """The parameters of checking a document."""

    name: Annotated[str, Meta(description="For a document that has none.")] = "document"


class RollbackQuery(Query):
    """The parameters of a rollback."""

    to: Annotated[str, Meta(description="The checkpoint.")] = "checkpoint"


class RulesQuery(Query):
    """The parameters of the routes for a run's rules."""

    activity: Annotated[str | None, Meta(description="Which rules, if it has come to several.")] = (
        None
    )


class ChangeQuery(Query):
    """The parameters of changing a run."""

    set: Settings = []
    set_json: JsonSettings = []
    reset: Resets = []
    shorten: Shortens = []
    force: Force = False


class ApplyQuery(ChangeQuery):
    """The parameters of applying a document."""

    dry_run: bool = False


class RunListQuery(Query):
    """The parameters of listing runs."""

    name: str | None = None
    state: State | None = None
    parent: Annotated[str | None, Meta(description="Only those that this run has started.")] = None
    before: Annotated[str | None, Meta(description="The `next` of the page before.")] = None
    limit: Annotated[int, Meta(ge=1, le=1000)] = 100


class StopAllQuery(Query):
    """The parameters of stopping all runs of a document."""

    name: str = ""


class CommandAllQuery(Query):
    """The parameters of a command for all runs in a state."""

    name: str | None = None
    state: Literal["failed", "stopped"] = "failed"


class ResumeAllQuery(CommandAllQuery):
    """The parameters of resuming many runs."""

    force: Force = False


class RunDocumentQuery(Query):
    """The parameters of getting a run's document."""

    previous: Annotated[bool, Meta(description="As it was before its last change.")] = False
    physical: Annotated[bool, Meta(description="With the endpoints that would be chosen now.")] = (
        False
    )


def _values(query: SubmitQuery | ChangeQuery | TrialQuery | RerunQuery) -> dict[str, Any]:
    """Return the values that `set` and `set_json` give, by the name of their variable."""
    values: dict[str, Any] = {}
    for name, text in map(_assignment, query.set):
        values[name] = UnparsedValue(text)
    for name, text in map(_assignment, query.set_json):
        values[name] = from_text(text, "json")
    return values


def _assignment(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals:
        raise RequestError(f"set takes name=value, not {text!r}")
    return name, value


@route(
    "POST",
    "/v1/runs",
    "operate",
    query=SubmitQuery,
    body=(XML,),
    status=201,
    headers=(IDEMPOTENCY_KEY,),
)
async def submit_run(call: Call) -> RunView:
    """Make a run of the document in the body."""
    query: SubmitQuery = call.query
    return await call.node.submit(
        call.body,
        _values(query),
        start=query.start,
        key=call.headers.get(IDEMPOTENCY_KEY.name),
        name=query.name,
        wait_s=query.wait_s,
        shorten=query.shorten,
        force=query.force,
    )


@route("GET", "/v1/runs", "read", query=RunListQuery)
async def list_runs(call: Call) -> RunPage:
    """A page of runs, newest first."""
    return await call.node.queries.listing(
        call.query.name, call.query.state, call.query.before, call.query.limit, call.query.parent
    )


@route("POST", "/v1/resume", "operate", query=ResumeAllQuery)
async def resume_runs(call: Call) -> Resumed:
    """Resume every run in a state."""
    query: ResumeAllQuery = call.query
    ids = await call.node.commands.command_all(
        "resume", query.name, (query.state,), force=query.force
    )
    return {"resumed": ids}


@route("POST", "/v1/cancel", "operate", query=CommandAllQuery)
async def cancel_runs(call: Call) -> Cancelled:
    """Cancel every run in a state."""
    return {
        "cancelled": await call.node.commands.command_all(
            "cancel", call.query.name, (call.query.state,)
        )
    }


@route("POST", "/v1/stop", "operate", query=StopAllQuery)
async def stop_runs(call: Call) -> Stopped:
    """Stop every run of a document."""
    return {
        "stopped": await call.node.commands.command_all(
            "stop", call.query.name, ("running", "waiting")
        )
    }


@route("GET", "/v1/runs/{id}", "read", query=WaitQuery)
async def get_run(call: Call) -> RunView:
    """A run, with its variables as they are now."""
    return await call.node.run(call.path["id"], call.query.wait_s)


async def _command(call: Call, event: Event, force: bool = False) -> RunView:
    wait_s = call.query.wait_s
    run = await call.node.command(call.path["id"], event, force=force)
    return await call.node.run(run["id"], wait_s) if wait_s else run


@route("POST", "/v1/runs/{id}/start", "operate", query=CommandQuery)
async def start_run(call: Call) -> RunView:
    """Start a run."""
    return await _command(call, "start", call.query.force)


@route("POST", "/v1/runs/{id}/stop", "operate", query=WaitQuery)
async def stop_run(call: Call) -> RunView:
    """Stop a run."""
    return await _command(call, "stop")


@route("POST", "/v1/runs/{id}/resume", "operate", query=CommandQuery)
async def resume_run(call: Call) -> RunView:
    """Resume a run."""
    return await _command(call, "resume", call.query.force)


@route("POST", "/v1/runs/{id}/cancel", "operate", query=WaitQuery)
async def cancel_run(call: Call) -> RunView:
    """Cancel a run."""
    return await _command(call, "cancel")


@route("POST", "/v1/runs/{id}/signals/{name}", "signal", body=Any, headers=(IDEMPOTENCY_KEY,))
async def signal_run(call: Call) -> Signalled:
    """Send a signal, whose value is the body."""
    run_id = await call.node.signal(
        call.path["id"], call.path["name"], call.body, key=call.headers.get(IDEMPOTENCY_KEY.name)
    )
    return {"run": run_id}


@route("POST", "/v1/runs/{id}/exceptions/{name}", "signal", body=Any, headers=(IDEMPOTENCY_KEY,))
async def raise_exception(call: Call) -> Signalled:
    """Raise an exception of the kind external, whose value is the body."""
    key = call.headers.get(IDEMPOTENCY_KEY.name)
    return {
        "run": await call.node.raise_exception(
            call.path["id"], call.path["name"], call.body, key=key
        )
    }


@route("POST", "/v1/runs/{id}/rollback", "operate", query=RollbackQuery)
async def roll_back_run(call: Call) -> RunView:
    """Put a stopped or failed run back to a checkpoint."""
    return await call.node.commands.roll_back(call.path["id"], call.query.to)


@route(
    "POST",
    "/v1/runs/{id}/rerun",
    "operate",
    query=RerunQuery,
    body=(XML,),
    status=201,
    body_is_optional=True,
)
async def rerun(call: Call) -> RunView:
    """Make a new run, of the document in the body if any, that reuses each result whose inputs are unchanged."""
    query: RerunQuery = call.query
    return await call.node.rerun(
        call.path["id"],
        call.body,
        _values(query),
        again=query.again,
        wait_s=query.wait_s,
        force=query.force,
    )


@route("GET", "/v1/runs/{id}/diagnosis", "read", returns=Diagnoses)
async def diagnose_run(call: Call) -> Any:
    """What may have caused a run's trouble, likeliest first."""
    return await call.node.diagnoser.run(call.path["id"])


@route("GET", "/v1/runs/{id}/provenance", "read")
async def get_provenance(call: Call) -> Provenance:
    """For each variable: the activity, the inputs and the endpoint that its value came from."""
    return {"variables": await call.node.queries.provenance(call.path["id"])}


@route("GET", "/v1/runs/{id}/case", "read", query=RulesQuery)
async def get_case(call: Call) -> RuleCase:
    """The case that a run has put to its rules, and how it differs from the nearest cornerstone."""
    return await rules.describe(call.node, call.path["id"], call.query.activity)


@route("POST", "/v1/runs/{id}/rules", "operate", query=RulesQuery, body=rules.NewRule, status=201)
async def add_rule(call: Call) -> AddedRule:
    """Add a rule for that case to the document, and let the run go on."""
    return await rules.add(call.node, call.path["id"], call.query.activity, call.body)


@route("DELETE", "/v1/documents/{name}/rules/{id}", "operate", status=204)
async def delete_rule(call: Call) -> None:
    """Take back a rule that was added. Runs that have it keep it."""
    rules.forget(call.node, call.path["name"], call.path["id"])


@route("GET", "/v1/runs/{id}/attempts", "read", query=AttemptsQuery)
async def list_attempts(call: Call) -> AttemptList:
    """A run's latest calls, and its handlers' latest steps, oldest first."""
    return await call.node.queries.attempts(call.path["id"], call.query.activity, call.query.limit)


@route("GET", "/v1/runs/{id}/graph", "read")
async def get_run_graph(call: Call) -> Chart:
    """A run's activity network."""
    return await call.node.queries.graph(call.path["id"])


@route("POST", "/v1/check", "read", query=CheckQuery, body=(XML,))
async def check_document(call: Call) -> CheckResult:
    """The problems of the document in the body, or else its name, variables and activity network."""
    try:
        network = await call.node.validator.check(call.body, call.query.name)
    except DocumentError as error:
        return {"problems": error.problems}
    variables = list(network.document.declared)
    return {"problems": [], "name": network.name, "variables": variables, "graph": chart(network)}


@route("GET", "/v1/runs/{id}/document", "read", query=RunDocumentQuery, media_type=XML)
async def get_run_document(call: Call) -> bytes:
    """A run's document."""
    if call.query.previous:
        return await call.node.queries.previous_document(call.path["id"])
    return await call.node.queries.document(call.path["id"], call.query.physical)


@route(
    "PUT",
    "/v1/runs/{id}/document",
    "operate",
    query=ChangeQuery,
    body=(XML,),
    body_is_optional=True,
)
async def change_run_document(call: Call) -> RunView:
    """Change the document, or with no body only the values, of a run that is not running."""
    query: ChangeQuery = call.query
    return await call.node.change(
        call.path["id"],
        call.body,
        _values(query),
        query.reset,
        shorten=query.shorten,
        force=query.force,
    )


@route("PUT", "/v1/documents/{name}", "operate", query=ApplyQuery, body=(XML,))
async def apply_document(call: Call) -> ApplyResult:
    """Make this the document of that name: start it, schedule it, or change its run."""
    query: ApplyQuery = call.query
    return await call.node.apply(
        call.path["name"],
        call.body,
        _values(query),
        reset=query.reset,
        shorten=query.shorten,
        force=query.force,
        dry_run=query.dry_run,
    )


@route("POST", "/v1/trials", "read", query=TrialQuery, body=(XML,), returns=TrialResult)
async def try_document(call: Call) -> Any:
    """The alerts that the document in the body would have raised on the stored past."""
    query: TrialQuery = call.query
    network = call.node.engine.compile(call.body, query.name)
    since_s = parse_duration(query.since) if query.since else None
    return await try_out(call.node, network, _values(query), since_s, query.mock, query.limit)


@route("GET", "/v1/documents", "read")
async def list_documents(call: Call) -> DocumentList:
    """The documents that have been applied."""
    return {"documents": call.node.documents.listing()}


@route("GET", "/v1/documents/{name}", "read")
async def get_document(call: Call) -> Document:
    """A document as it was applied, with its values."""
    return call.node.documents.find(call.path["name"])


@route("DELETE", "/v1/documents/{name}", "operate", status=204)
async def delete_document(call: Call) -> None:
    """Forget a document and its schedule. Its runs go on."""
    call.node.documents.remove(call.path["name"])
