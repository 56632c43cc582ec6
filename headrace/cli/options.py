"""The arguments and options that commands of several topics share, and the parsing of values."""

from pathlib import Path
from typing import Any

import click
import msgspec

from headrace.language import UsageError
from headrace.text import UnparsedValue

PATH = click.Path(path_type=Path)

document_argument = click.argument("document", metavar="DOC", type=PATH)
optional_document_argument = click.argument("document", metavar="[DOC]", type=PATH, required=False)
documents_argument = click.argument(
    "paths", metavar="DOC|DIR...", type=PATH, nargs=-1, required=True
)
run_argument = click.argument("run")

json_option = click.option("--json", "as_json", is_flag=True, help="Print the answer as JSON.")
wait_option = click.option(
    "--wait", metavar="DURATION", help="Wait until the run is at rest, at most this long."
)
values_option = click.option(
    "--set", "values", multiple=True, metavar="NAME=VALUE", help="A variable's value."
)
reset_option = click.option(
    "--reset", multiple=True, metavar="ID", help="Let the change discard this activity's state."
)
mock_option = click.option(
    "--mock",
    "mocks",
    multiple=True,
    metavar="SERVICE.OPERATION=JSON",
    help="Make this operation always return this value.",
)
config_option = click.option(
    "--config", metavar="FILE", type=PATH, help="By default, headrace.toml if there is one."
)
memory_option = click.option(
    "--memory",
    metavar="MIB",
    type=click.IntRange(512),
    help="Memory to keep within, worker processes included. By default, the container's or the machine's.",
)
tls_cert_option = click.option(
    "--tls-cert", metavar="FILE", type=PATH, help="A certificate chain, in PEM."
)
tls_key_option = click.option(
    "--tls-key", metavar="FILE", type=PATH, help="The certificate's private key."
)


def parse_values(assignments: tuple[str, ...]) -> dict[str, str]:
    """Return the values that `--set` options give, by the name of their variable."""
    values: dict[str, str] = {}
    for assignment in assignments:
        name, equals, value = assignment.partition("=")
        if not equals:
            raise UsageError(f"--set takes NAME=VALUE, not {assignment!r}")
        values[name] = UnparsedValue(value)
    return values


def parse_json(text: str) -> Any:
    try:
        return msgspec.json.decode(text)
    except msgspec.DecodeError:
        raise UsageError(f"{text!r} is not JSON; text goes in double quotes") from None
