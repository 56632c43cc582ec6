"""The file sink. A path with `*` gets numbered part files, and any other path a single file."""

from pathlib import Path

from headrace_engine.storage.keys import SinkKey
from headrace_services.connectors.context import ConnectorError
from headrace_services.connectors.files.part_files import write_parts
from headrace_services.connectors.files.single_file import SingleFile
from headrace_services.connectors.output_file import OutputError
from headrace_services.connectors.sink_context import SinkTaskContext


async def sink(context: SinkTaskContext) -> None:
    """Check the path, claim it unless it holds someone else's data, and write the stream to it."""
    path = Path(context.url)
    is_pattern = "*" in path.name
    if path.name.count("*") > 1 or "*" in str(path.parent) or (is_pattern and path.suffix == ".gz"):
        raise ConnectorError(
            "a sink's path may have one *, in the name of a file that is not gzipped"
        )
    if path.exists() and not path.is_file():
        raise ConnectorError(f"{path} is not a regular file")
    path.parent.mkdir(parents=True, exist_ok=True)
    if not context.tree.get(SinkKey.CLAIMED, bool):
        files = path.parent.glob(path.name) if is_pattern else [path]
        for file in files:
            if file.exists() and file.stat().st_size:
                raise ConnectorError(
                    f"{file} is there already, and this data directory did not write it; move it away"
                )
        context.tree.set(SinkKey.CLAIMED, True)
    context.connected()
    try:
        if is_pattern:
            await write_parts(context, path)
        else:
            await SingleFile(context, path).run()
    except OutputError as error:
        raise ConnectorError(str(error)) from None
