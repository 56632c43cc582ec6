"""Stores with segments in them, and damage to those."""

import random

from support.shell import wait_until

SEGMENT_ROWS = 33_000
_amounts = random.Random(1)
PAYMENTS = [{"n": n, "amount": _amounts.randrange(10**9)} for n in range(3 * SEGMENT_ROWS + 10)]
"""Three segments' worth, and ten that stay in the database."""


def segment_files(folder):
    return sorted(folder.glob("segments*/pay/*.parquet"))


def fill(server, folder, events):
    for start in range(0, len(events), SEGMENT_ROWS):
        before = len(segment_files(folder))
        server.publish("pay", events[start : start + SEGMENT_ROWS])
        if start + SEGMENT_ROWS <= len(events):
            wait_until(lambda before=before: len(segment_files(folder)) > before)
    assert totals(server)[0] >= len(events)


def totals(server, stream="pay"):
    sql = f"select count(*), sum(amount)::bigint from {stream}"
    return server.ok("POST", "/v1/query", {"sql": sql})["rows"][0]


def expected_totals(events):
    return [len(events), sum(event["amount"] for event in events)]


def flip_bit(file, position=None):
    content = bytearray(file.read_bytes())
    content[len(content) // 3 if position is None else position] ^= 0x10
    file.write_bytes(content)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
