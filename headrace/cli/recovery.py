"""The commands for finding out what went wrong, and going on from there."""

from pathlib import Path
from typing import TYPE_CHECKING, Any
from xml.sax.saxutils import quoteattr

import click
import msgspec

from headrace import diagnosis_text
from headrace.cli.helpers import fields, remote, table
from headrace.cli.runs import brief, json_value, run_argument, values_option, wait_option
from headrace.language import UsageError, load
from headrace.text import printable

if TYPE_CHECKING:
    from headrace.client import Client

commands = click.Group()


@commands.command("raise")
@run_argument
@click.argument("name")
@click.argument("value", metavar="[JSON]", default="null")
@remote(fields)
async def exception(client: "Client", run: str, name: str, value: str) -> Any:
    """Raise an exception of the kind external in a run."""
    body = msgspec.json.encode(json_value(value))
    return await client.request("POST", "runs", run, "exceptions", name, body=body)


@commands.command()
@run_argument
@click.argument("checkpoint")
@remote(brief)
async def rollback(client: "Client", run: str, checkpoint: str) -> Any:
    """Put a stopped or failed run back to a checkpoint."""
    return await client.request("POST", "runs", run, "rollback", to=checkpoint)


@commands.command()
@run_argument
@click.argument("document", metavar="[DOC]", type=click.Path(path_type=Path), required=False)
@values_option
@click.option("--again", multiple=True, metavar="ID", help="Call this activity in any case.")
@wait_option
@remote(brief)
async def rerun(
    client: "Client", run: str, document: Path | None, values: tuple[str, ...], **query: Any
) -> Any:
    """Make a new run that reuses each result whose inputs are unchanged."""
    body = load(document).source if document else None
    return await client.request("POST", "runs", run, "rerun", body=body, set=values, **query)


@commands.command()
@run_argument
@click.argument("variable", required=False)
@remote(
    lambda found: table(
        [{"variable": name} | made for name, made in found.items()],
        *("variable", "value", "activity", "inputs", "endpoint", "time"),
    )
)
async def provenance(client: "Client", run: str, variable: str | None) -> Any:
    """Show the activity, the inputs and the endpoint that each variable's value came from."""
    found = (await client.request("GET", "runs", run, "provenance"))["variables"]
    if variable and variable not in found:
        raise UsageError(
            f"the run has no variable {variable!r}; it has {', '.join(found) or 'none'}"
        )
    return {variable: found[variable]} if variable else found


def _case(answer: dict[str, Any]) -> None:
    if "case" not in answer:
        return fields(answer)
    decided = " / ".join(answer["conclusion"]) or "no rule"
    click.echo(f"At {answer['activity']}, {decided} covers this case.\n")
    if stone := answer["cornerstone"]:
        click.echo(
            f"Beside the cornerstone of {' / '.join(answer['compared_with'])}, from run {stone['run']}:"
        )
    if answer["differences"]:
        table(answer["differences"], "name", "case", "cornerstone")
    else:
        table(
            [{"name": name, "case": value} for name, value in answer["case"].items()],
            "name",
            "case",
        )
    if answer["added"]:
        click.echo("\nRules that have been added:")
        table(
            [rule | {"xml": " ".join(rule["xml"].split())} for rule in answer["added"]],
            "id",
            "activity",
            "xml",
        )
    return click.echo(
        f"\nTo add one: headrace rule {answer['run']} --test CONDITION --call WORKFLOW"
    )


@commands.command()
@run_argument
@click.option("--activity", metavar="ID", help="Which rules, if it has come to several.")
@click.option("--test", metavar="CONDITION", help="Add a rule with this condition.")
@click.option("--call", "workflow", metavar="WORKFLOW", help="It calls this workflow,")
@click.option("--then", metavar="XML", default="", help="and has these activities or terms.")
@click.option(
    "--forget", metavar="ID", help="Take back a rule that was added. RUN is the document's name."
)
@remote(_case)
async def rule(
    client: "Client",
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
    then = (f"<call workflow={quoteattr(workflow)}/>" if workflow else "") + then
    body = msgspec.json.encode({"test": test, "then": then})
    return await client.request("POST", "runs", run, "rules", body=body, activity=activity)


def _diagnosis(answer: dict[str, Any]) -> None:
    nothing = ["The time for solving ran out." if answer["more"] else "Nothing is wrong with it."]
    for line in diagnosis_text.lines(answer) if answer["diagnoses"] else nothing:
        click.echo(printable(line))


@commands.command()
@click.argument("name", metavar="RUN|ALERT|STREAM")
@click.option(
    "--kind",
    type=click.Choice(["run", "alert", "stream"]),
    help="The first of these that has the name, if left out.",
)
@remote(_diagnosis)
async def why(client: "Client", name: str, kind: str | None) -> Any:
    """Name the first cause of a run's trouble, a firing alert, or a stream that has stopped."""
    from headrace.client import ApiError

    for each in [kind] if kind else ["run", "alert", "stream"]:
        try:
            return await client.request("GET", f"{each}s", name, "diagnosis")
        except ApiError as error:
            if kind or error.status != 404:
                raise
    raise UsageError(f"no run, firing alert or stream has the id or name {name!r}")
