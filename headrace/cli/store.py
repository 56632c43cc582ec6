"""The commands that back up, verify and restore a store, and the options that name a store."""

import sys
from collections.abc import Coroutine
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

import click

from headrace.cli.options import PATH
from headrace.cli.output import print_fields, print_json
from headrace.cli.remote import remote
from headrace.language import UsageError

if TYPE_CHECKING:
    from headrace.client import Client
    from headrace_engine.log.verification import Findings
    from headrace_engine.storage.lease import Database

commands = click.Group()
data_option = click.option(
    "--data",
    metavar="DIR",
    type=PATH,
    default="headrace-data",
    show_default=True,
    help="The data directory.",
)
store_option = click.option(
    "--store",
    metavar="URL",
    envvar="HEADRACE_STORE",
    show_envvar=True,
    help="A PostgreSQL database, in place of the SQLite file.",
)
segments_option = click.option(
    "--segments",
    metavar="DIR|URL",
    envvar="HEADRACE_SEGMENTS",
    show_envvar=True,
    help="With --store: a shared folder, or s3://bucket/folder, for older events. By default, --data.",
)


def database_of(store: str | None, segments: str | None, data: Path) -> Database | None:
    """Return the PostgreSQL store that the options name, or None for a SQLite store."""
    if not store:
        if segments:
            raise UsageError("--segments needs --store; a SQLite store keeps them in --data")
        return None
    if not (find_spec("asyncpg") and find_spec("fsspec")):
        raise UsageError("--store needs: pip install 'headrace[postgres]'")
    from headrace_engine.storage import StoreError
    from headrace_engine.storage.lease import Database

    try:
        return Database(store, segments or data)
    except StoreError as error:
        raise UsageError(str(error)) from None


@commands.command()
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
@remote(print_fields)
async def backup(client: Client, file: Path) -> dict[str, object]:
    """Copy the whole store to a file, while the server runs."""
    from headrace.cli.downloads import save

    async with client.open("GET", "backup") as response:
        await save(response.content.iter_any(), file, mode=0o600)
    return {"file": str(file), "bytes": file.stat().st_size}


@commands.command()
@click.argument("path", metavar="[BACKUP|DIR]", type=PATH, required=False)
@data_option
@store_option
@segments_option
@click.option(
    "--set-aside", is_flag=True, help="Give up the events that are damaged. Stop the server first."
)
@click.option("--json", "as_json", is_flag=True, help="Print the findings as JSON.")
def verify(
    path: Path | None,
    data: Path,
    store: str | None,
    segments: str | None,
    set_aside: bool,
    as_json: bool,
) -> None:
    """Check every event in a store or a backup against its checksum.

    Exit status: 0 sound or set aside, 1 damaged, 2 it cannot be checked.
    """
    from headrace.cli import maintenance

    is_backup = path is not None and not path.is_dir()
    if path and is_backup:
        if set_aside:
            raise UsageError("a backup is never changed; use `headrace restore --set-aside`")
        findings = _run_check(maintenance.verify_backup(path))
    elif not path and (database := database_of(store, segments, data)):
        findings = _run_check(maintenance.verify_database(database, set_aside))
    else:
        findings = _run_check(maintenance.verify_directory(path or data, set_aside))
    if as_json:
        print_json(findings)
    else:
        print(*maintenance.report(findings), _verdict(findings, set_aside, is_backup), sep="\n")
    needs_setting_aside = (findings.losses or findings.ahead) and not set_aside
    sys.exit(1 if findings.unknown or needs_setting_aside else 0)


def _verdict(findings: Findings, set_aside: bool, is_backup: bool) -> str:
    """Return the last line of the report, which says what to do next."""
    if findings.unknown:
        return "Put the right database back, or move those files out of the folder."
    if findings.ahead and not set_aside:
        return "Put the right database back, or give those events up with --set-aside."
    if not findings.losses:
        return "Those events are set aside." if findings.ahead else "It is sound."
    if set_aside:
        return "Those events are set aside, and readers will skip them."
    if is_backup:
        return "`headrace restore --set-aside` restores the rest."
    return "Put back a sound copy of each damaged file, or give its events up with --set-aside."


@commands.command()
@click.argument("file", type=PATH)
@data_option
@store_option
@segments_option
@click.option("--set-aside", is_flag=True, help="If some events are damaged, restore the rest.")
def restore(
    file: Path, data: Path, store: str | None, segments: str | None, set_aside: bool
) -> None:
    """Make a new data directory, or a new PostgreSQL store, from a backup."""
    from headrace.cli import maintenance

    database = database_of(store, segments, data)
    findings = _run_check(maintenance.restore(file, data, database, set_aside))
    if findings.losses:
        report = "\n".join(maintenance.report(findings))
        if not set_aside:
            raise UsageError(
                f"{file} is damaged.\n{report}\nUse another backup, or restore the rest with --set-aside."
            )
        print(report)
    command = f"headrace serve --data {data}"
    if store:
        command += " --store …"
    if segments:
        command += " --segments …"
    print(f"Restored. Start it with: {command}")


def _run_check(check: Coroutine[None, None, Findings]) -> Findings:
    """Run a check of a store, and report a failure of the store as a usage error."""
    import asyncio

    from headrace_engine.storage import StoreError

    try:
        return asyncio.run(check)
    except (StoreError, OSError) as error:
        raise UsageError(str(error)) from None
