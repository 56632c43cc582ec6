"""The vocabulary of the language with its installed stages, and loading documents from files."""

from collections.abc import Iterator
from pathlib import Path

from headrace_dscl.elements.stages import Stage
from headrace_dscl.markup import DOCUMENT_BYTES_MAX
from headrace_dscl.network import Network
from headrace_dscl.vocabulary import vocabulary


class UsageError(Exception):
    """The command cannot do what it was asked, and has changed nothing."""


def _installed_stages() -> Iterator[type[Stage]]:
    from importlib.metadata import entry_points

    return (
        entry.load()
        for entry in sorted(entry_points(group="headrace.stages"), key=lambda entry: entry.name)
    )


VOCABULARY = vocabulary(_installed_stages)


def load(path: Path) -> Network:
    """Compile the document in a file. Raises `DocumentError` if the document is faulty."""
    try:
        with path.open("rb") as file:
            source = file.read(DOCUMENT_BYTES_MAX + 1)
    except OSError as error:
        raise UsageError(f"cannot read the document {path}: {error.strerror}") from None
    return Network(source, str(path), VOCABULARY)
