"""The service that wide.py calls."""

import headrace

service = headrace.Service("s")


@service.operation
def arrow(rows: pa.Table):  # noqa: F821  # Activities alone need no Arrow.
    return rows


@service.operation
def lists(rows):
    return rows


@service.operation
async def one(v):
    return {"w": v}
