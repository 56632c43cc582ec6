"""The statements that delete runs from PostgreSQL, in the steps of `purging.py`.

Each takes the epoch as $1 and a list of names as $2, and does nothing under an older epoch.
"""

from headrace_engine.storage.purging import DELETED

_IS_OWNER = "EXISTS (SELECT FROM headrace.owner WHERE epoch = $1 FOR KEY SHARE)"
_DELETE_SOME = """DELETE FROM headrace.{table} WHERE {is_owner} AND ctid = ANY (ARRAY(
    SELECT ctid FROM (
        SELECT ctid, sum(size) OVER (ROWS UNBOUNDED PRECEDING) - size AS bytes_before
        FROM ({rows} LIMIT $3) AS first_rows
    ) AS summed WHERE bytes_before < $4::bigint
))"""

HIDE_RUNS = f"""UPDATE headrace.runs SET state = '{DELETED}', fault = NULL
    WHERE {_IS_OWNER} AND id = ANY ($2)"""
DELETE_ATTEMPTS = _DELETE_SOME.format(
    table="attempts",
    is_owner=_IS_OWNER,
    rows="SELECT ctid, length(record) AS size FROM headrace.attempts WHERE run = ANY ($2)",
)
"""Deletes up to $3 attempts of these runs, and stops at $4 bytes."""
DELETE_ITEMS = _DELETE_SOME.format(
    table="items",
    is_owner=_IS_OWNER,
    rows=r"""SELECT found.* FROM unnest($2::bytea[]) AS prefix, LATERAL (
        SELECT ctid, length(value) AS size FROM headrace.items
        WHERE headrace.head(name) BETWEEN prefix AND prefix || '\xffff'::bytea
        ORDER BY headrace.head(name) LIMIT $3
    ) AS found""",
)
"""Deletes up to $3 items whose names have these short prefixes, and stops at $4 bytes."""
DELETE_RUNS = f"DELETE FROM headrace.runs WHERE {_IS_OWNER} AND id = ANY ($2)"
DELETE_DOCUMENTS = f"DELETE FROM headrace.documents WHERE {_IS_OWNER} AND digest = ANY ($2)"
