"""The command line. Each command imports what it needs, so that a quick one starts quickly."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from headrace.language import VOCABULARY, UsageError, load
from headrace_dscl.errors import DocumentError

app = typer.Typer(
    help="Durable workflows over event streams and over services that come and go.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
Document = Annotated[Path, typer.Argument(metavar="DOC", help="A DSCL document.")]
Pairs = list[str] | None


@app.command()
def run(
    document: Document,
    inputs: Annotated[
        Pairs,
        typer.Option(
            "--input",
            metavar="STREAM=FILE",
            help="JSON Lines, JSON, CSV or Parquet, plain or gzipped; - is standard input.",
        ),
    ] = None,
    outputs: Annotated[
        Pairs,
        typer.Option(
            "--output",
            metavar="STREAM=FILE",
            help="The same formats, by the file's ending; - is standard output.",
        ),
    ] = None,
    services: Annotated[
        Pairs,
        typer.Option(
            "--service",
            metavar="NAME=URL|MODULE:ATTR",
            help="An endpoint of a service. Repeat the name for several.",
        ),
    ] = None,
    values: Annotated[
        Pairs, typer.Option("--set", metavar="NAME=VALUE", help="A variable's value.")
    ] = None,
    signals: Annotated[
        Pairs, typer.Option("--signal", metavar="NAME=JSON", help="A signal for a <wait>.")
    ] = None,
    dead_letters: Annotated[
        str | None, typer.Option(metavar="FILE", help="Write the dead letters here.")
    ] = None,
    data: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Keep the state here. Run again with it to resume."),
    ] = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print the run object on standard output.")
    ] = False,
) -> None:
    """Run a document to its end.

    Exit status: 0 finished, 1 failed or stopped, 2 bad document or usage, 3 finished with dead letters.
    """
    from headrace.job import command, options

    stdout = command.claim_stdout()
    plan = options.plan(
        load(document),
        inputs or [],
        outputs or [],
        services or [],
        values or [],
        signals or [],
        dead_letters,
    )
    raise typer.Exit(command.run(plan, data, as_json, stdout))


@app.command()
def check(
    documents: Annotated[list[Path], typer.Argument(metavar="DOC...", help="DSCL documents.")],
) -> None:
    """Report everything that is wrong with documents."""
    sound = True
    for path in documents:
        try:
            load(path)
            print(f"{path}: ok")
        except (DocumentError, UsageError) as error:
            print(error, file=sys.stderr)
            sound = False
    raise typer.Exit(0 if sound else 2)


@app.command()
def graph(document: Document) -> None:
    """Print a document's activity network as a Mermaid flowchart."""
    from headrace_dscl.graph import mermaid

    print(mermaid(load(document)), end="")


@app.command()
def schema() -> None:
    """Print an XML Schema of the language, for editors."""
    from headrace_dscl.xsd import xsd

    print(xsd(VOCABULARY), end="")


@app.command()
def demo() -> None:
    """Run a pipeline over two endpoints, and kill one. Needs no file and no network."""
    from headrace.demo.show import show

    raise typer.Exit(show())


def main() -> None:
    try:
        app(prog_name="headrace")
    except (DocumentError, UsageError) as error:
        print(error if isinstance(error, DocumentError) else f"headrace: {error}", file=sys.stderr)
        sys.exit(2)
