"""Files as a sink: one that holds the stream as it stands, or numbered parts that hold all its events."""

from pathlib import Path

from headrace_engine.storage.keys import SinkKey
from headrace_services.connectors.link import ConnectorError
from headrace_services.connectors.output_file import OutputError
from headrace_services.connectors.part_files import write_parts
from headrace_services.connectors.single_file import SingleFile
from headrace_services.connectors.sink_link import SinkLink


async def sink(link: SinkLink) -> None:
    path = Path(link.url)
    is_pattern = "*" in path.name
    if path.name.count("*") > 1 or "*" in str(path.parent) or (is_pattern and path.suffix == ".gz"):
        raise ConnectorError(
            "a sink's path may have one *, in the name of a file that is not gzipped"
        )
    if path.exists() and not path.is_file():
        raise ConnectorError(f"{path} is not a regular file")
    path.parent.mkdir(parents=True, exist_ok=True)
    if not link.tree.get(SinkKey.CLAIMED, bool):
        for file in path.parent.glob(path.name) if is_pattern else [path]:
            if file.exists() and file.stat().st_size:
                raise ConnectorError(
                    f"{file} is there already, and this data directory did not write it; move it away"
                )
        link.tree.set(SinkKey.CLAIMED, True)
    link.connected()
    try:
        if is_pattern:
            await write_parts(link, path)
        else:
            await SingleFile(link, path).keep_up()
    except OutputError as error:
        raise ConnectorError(str(error)) from None
