"""Finding the documents that a command's arguments name."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from headrace.language import UsageError
from headrace_dscl.network import Network


def document_paths(given: Iterable[Path]) -> Iterator[Path]:
    """Yield each file, and for each folder the .xml files in and under it."""
    for path in given:
        found = sorted(path.rglob("*.xml")) if path.is_dir() else [path]
        if not found:
            raise UsageError(f"there is no .xml file in {path}")
        yield from found


def unique_by_name(networks: list[Network]) -> list[Network]:
    """Return one document of each name. Raise `UsageError` if two files use the same name."""
    by_name: dict[str, Network] = {}
    for network in networks:
        first = by_name.setdefault(network.name, network)
        if first.file != network.file:
            raise UsageError(f"{first.file} and {network.file} are both named {network.name!r}")
    return list(by_name.values())
