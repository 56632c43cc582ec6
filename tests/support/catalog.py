"""An embedded node in virtual time, for tests of the catalog, retention and consumers."""

import asyncio
import json

from support.world import document, live, open_node

_START = "2026-03-01T00:00Z"


def doc(composition="", streams="", name=None, variables="", more="", attributes=""):
    declared = f"<streams>{streams}</streams>" if streams else ""
    named = f' name="{name}"' if name else ""
    text = document(composition, variables, declared + more)
    return text.replace("<dscl>", f"<dscl{named} {attributes}>")


def _write_config(folder):
    """Give the operator the connectors a and b, which follow a.jsonl and b.jsonl."""
    config = folder / "headrace.toml"
    config.write_text('connectors.a.url = "a.jsonl"\nconnectors.b.url = "b.jsonl"')
    for name in "ab":
        (folder / f"{name}.jsonl").touch()
    return config


def open_catalog_node(folder, **settings):
    """Like `open_node`, with the connectors a and b."""
    return open_node(folder, _START, config=_write_config(folder), **settings)


def on_node(folder, scenario, **settings):
    """Like `live`, with the connectors a and b."""
    return live(folder, _START, scenario, config=_write_config(folder), **settings)


async def publish(node, stream, *bounds):
    lines = (json.dumps({"n": n}) + "\n" for n in range(*bounds))
    await node.streams.publish(stream, "".join(lines).encode())
    await asyncio.sleep(1)


async def numbers(node, stream):
    body = b"".join([part async for part in node.streams.read(stream)])
    return [json.loads(line)["n"] for line in body.splitlines()]


async def stop(node, run):
    await node.command(run["id"], "stop")
    assert (await node.run(run["id"], 60))["state"] == "stopped"


def sources(node):
    return sorted(binding["stream"] for binding in node.streams.connectors.listing())
