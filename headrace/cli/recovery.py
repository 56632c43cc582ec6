"""The commands that find out why a run failed, and that recover from the failure."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
import msgspec

from headrace.cli import diagnosis_text
from headrace.cli.options import (
    optional_document_argument,
    parse_json,
    parse_values,
    run_argument,
    values_option,
    wait_option,
)
from headrace.cli.output import print_fields, print_table
from headrace.cli.remote import remote
from headrace.cli.runs import force_option, print_run
from headrace.language import UsageError, load
from headrace.text import printable

if TYPE_CHECKING:
    from headrace.client import Client
    from headrace.schemas.rules import RuleCase
    from headrace.schemas.runs import Provenance, Signalled, VariableSource
    from headrace_engine.workflow.view import RunView
    from headrace_services.diagnosis.answer import Diagnoses

commands = click.Group()

_DIAGNOSABLE_KINDS = ("run", "alert", "stream")


def _print_diagnoses(response: Diagnoses) -> None:
    if response["diagnoses"]:
        for line in diagnosis_text.lines(response):
            click.echo(printable(line))
    elif response["more"]:
        click.echo("The time for solving ran out.")
    else:
        click.echo("Nothing is wrong with it.")


@commands.command()
@click.argument("name", metavar="RUN|ALERT|STREAM")
@click.option(
    "--kind",
    type=click.Choice(_DIAGNOSABLE_KINDS),
    help="What the name refers to. By default, the first of these kinds that has the name.",
)
@remote(_print_diagnoses)
async def why(client: Client, name: str, kind: str | None) -> Diagnoses:
    """Find the root cause of a failure.

    It explains a run in trouble, a firing alert, or a stream that has stopped.
    """
    from headrace.client import ApiError

    candidates = (kind,) if kind else _DIAGNOSABLE_KINDS
    for candidate in candidates:
        try:
            diagnoses: Diagnoses = await client.request("GET", f"{candidate}s", name, "diagnosis")
        except ApiError as error:
            if kind or error.code != "not_found":
                raise
        else:
            return diagnoses
    raise UsageError(f"no run, firing alert or stream has the id or name {name!r}")


def _print_provenance(sources: dict[str, VariableSource]) -> None:
    rows = [{"variable": name, **source} for name, source in sources.items()]
    print_table(rows, "variable", "value", "activity", "inputs", "endpoint", "time")


@commands.command()
@run_argument
@click.argument("variable", required=False)
@remote(_print_provenance)
async def provenance(client: Client, run: str, variable: str | None) -> dict[str, VariableSource]:
    """Show where the values of a run's variables came from.

    It names the activity, the inputs and the endpoint that produced each value.
    """
    response: Provenance = await client.request("GET", "runs", run, "provenance")
    sources = response["variables"]
    if not variable:
        return sources
    if variable not in sources:
        known = ", ".join(sources) or "none"
        raise UsageError(f"the run has no variable {variable!r}; it has {known}")
    return {variable: sources[variable]}


@commands.command()
@run_argument
@optional_document_argument
@values_option
@click.option(
    "--again", multiple=True, metavar="ID", help="Call this activity even if it could be reused."
)
@wait_option
@force_option
@remote(print_run)
async def rerun(
    client: Client,
    run: str,
    document: Path | None,
    values: tuple[str, ...],
    again: tuple[str, ...],
    wait: str | None,
    force: bool,
) -> RunView:
    """Make a new run that reuses each result whose inputs are unchanged."""
    source = load(document).source if document else None
    return await client.rerun(
        run, source, parse_values(values), again=again, wait=wait, force=force
    )


@commands.command()
@run_argument
@click.argument("checkpoint")
@remote(print_run)
async def rollback(client: Client, run: str, checkpoint: str) -> RunView:
    """Put a stopped or failed run back to a checkpoint."""
    rolled_back: RunView = await client.request("POST", "runs", run, "rollback", to=checkpoint)
    return rolled_back


@commands.command("raise")
@run_argument
@click.argument("name")
@click.argument("value", metavar="[JSON]", default="null")
@remote(print_fields)
async def raise_exception(client: Client, run: str, name: str, value: str) -> Signalled:
    """Raise an exception of the kind external in a run."""
    body = msgspec.json.encode(parse_json(value))
    response: Signalled = await client.request("POST", "runs", run, "exceptions", name, body=body)
    return response


def _print_case_or_added_rule(response: Any) -> None:
    if "case" in response:
        _print_case(response)
    else:
        print_fields(response)


def _print_case(case: RuleCase) -> None:
    deciding_rule = " / ".join(case["conclusion"]) or "no rule"
    click.echo(f"At {case['activity']}, {deciding_rule} covers this case.\n")
    cornerstone = case["cornerstone"]
    if cornerstone:
        compared_with = " / ".join(case["compared_with"])
        click.echo(f"Beside the cornerstone of {compared_with}, from run {cornerstone['run']}:")

    if case["differences"]:
        print_table(case["differences"], "name", "case", "cornerstone")
    else:
        variables = [{"name": name, "case": value} for name, value in case["case"].items()]
        print_table(variables, "name", "case")

    if case["added"]:
        rules = [{**rule, "xml": " ".join(rule["xml"].split())} for rule in case["added"]]
        click.echo("\nRules that have been added:")
        print_table(rules, "id", "activity", "xml")
    click.echo(f"\nTo add one: headrace rule {case['run']} --test CONDITION --call WORKFLOW")


@commands.command()
@run_argument
@click.option("--activity", metavar="ID", help="Which rules, if the run has reached several sets.")
@click.option("--test", metavar="CONDITION", help="Add a rule with this condition.")
@click.option(
    "--call", "workflow", metavar="WORKFLOW", help="The workflow that the new rule calls."
)
@click.option("--then", metavar="XML", default="", help="The new rule's activities or terms.")
@click.option(
    "--forget", metavar="ID", help="Remove a rule that was added. RUN is then the document's name."
)
@remote(_print_case_or_added_rule)
async def rule(
    client: Client,
    run: str,
    activity: str | None,
    test: str | None,
    workflow: str | None,
    then: str,
    forget: str | None,
) -> Any:
    """Show the case that a run has put to its rules, or add a rule for it."""
    if forget:
        return await client.request("DELETE", "documents", run, "rules", forget)
    if bool(test) != bool(workflow or then):
        raise UsageError("--test goes with --call or --then")
    if not test:
        return await client.request("GET", "runs", run, "case", activity=activity)
    if workflow:
        from xml.sax.saxutils import quoteattr  # It imports urllib and ssl.

        then = f"<call workflow={quoteattr(workflow)}/>{then}"
    body = msgspec.json.encode({"test": test, "then": then})
    return await client.request("POST", "runs", run, "rules", body=body, activity=activity)
