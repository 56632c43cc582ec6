"""Asks an embedded node's warehouse."""

import json
from decimal import Decimal

from headrace_engine.questions import Question


async def exact_answer(node, *args, **more):
    """Return the answer to a `Question`, in which each fraction has all its digits."""
    parts = [part async for part in node.warehouse.answer(Question(*args, **more), "json")]
    return json.loads(b"".join(parts), parse_float=Decimal)
