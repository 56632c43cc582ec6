"""Objects from variables, and rows from queries, have their own nulls and no others."""

import pytest

from headrace_engine.rows import event_json, null_padding, tables
from support.world import document

VARIABLES = 'fallback:json={"z":null,"y":1} others:json=[{"m":null},{"n":2}]'
FALLBACK = {"z": None, "y": 1}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("coalesce(o, $fallback)", [{"a": 1}, FALLBACK]),
        ("case when id = 1 then {a: 1} else $fallback end", [{"a": 1}, FALLBACK]),
        ("$others[id]", [{"m": None}, {"n": 2}]),
    ],
)
def test_an_object_from_a_variable_has_its_own_members(world, text, expected):
    world.feed("in", [{"id": 1, "o": {"a": 1}}, {"id": 2}])
    pipeline = f'<pipeline from="in" to="out"><derive name="r">{text}</derive></pipeline>'
    world.run(document(pipeline, variables=VARIABLES))
    assert [row["r"] for row in world.rows("out")] == expected


def test_new_rows_with_a_null_are_not_written_with_the_padding_that_they_get_later():
    answer = tables.table_of([{"id": 0, "x": None, "o": {"b": 2, "c": None}}], 0)
    other = tables.table_of([{"id": 2, "o": {"a": 1}, "more": 1}], 0)
    both = null_padding.concat_events([null_padding.after_stage(answer, ()), other])
    assert event_json.records(both) == [
        {"id": 0, "x": None, "o": {"b": 2, "c": None}},
        {"id": 2, "o": {"a": 1}, "more": 1},
    ]
