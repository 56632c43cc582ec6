"""What documents have declared under a release is in the catalog after an upgrade."""

import asyncio
import shutil
from pathlib import Path

import pytest

from headrace.node.catalog_updates import RetentionShortenedError
from stored.make_catalog import APPLIED, NEXT
from support.catalog import doc, numbers, on_node, open_catalog_node, sources


@pytest.fixture(params=sorted(Path(__file__).parent.glob("*-catalog")), ids=lambda path: path.name)
def folder(request, tmp_path):
    shutil.copytree(request.param / "data", tmp_path / "data")
    return tmp_path


def test_all_declarations_are_in_force(folder):
    async def scenario(node):
        assert node.catalog.retentions() == {"in": 20}
        assert node.catalog.views() == {"v": "select 1 as one"}
        assert node.catalog.cubes()["c"].measures == (("total", "sum(n)"),)
        record_format = node.catalog.record_format("in")
        assert (record_format.decimal, record_format.fields[0].type) == (",", "int")
        assert sources(node) == ["in", "other"]
        for name, text in APPLIED.items():
            assert (await node.apply(name, text))["action"] == "unchanged"

    on_node(folder, scenario)
    on_node(folder, scenario)


@pytest.mark.virtual_time
async def test_the_readers_of_each_stream_are_known(folder):
    async with open_catalog_node(folder) as node:
        with pytest.raises(RetentionShortenedError, match="'reader'"):
            await node.submit(doc("", '<stream name="empty" retain="1h"/>'))
        await asyncio.sleep(60)
        assert await numbers(node, "in") == [1]
        await node.submit(NEXT, wait_s=10)
        assert await numbers(node, "out") == [0, 1]


@pytest.mark.virtual_time
async def test_the_source_of_an_unnamed_document_outlasts_its_run(folder):
    async with open_catalog_node(folder, retain_runs_s=1) as node:
        await asyncio.sleep(10)
        assert (await node.queries.listing("document", None, None, 1))["runs"] == []
        assert sources(node) == ["in", "other"]
