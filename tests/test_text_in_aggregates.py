"""Which values other than numbers a window's aggregates take for numbers."""

from support.world import document

WINDOW = """<pipeline from="in" to="out"><window time="ts" size="1h" by="k">
  <aggregate name="total">sum(v)</aggregate><aggregate name="hi">max(v)</aggregate>
</window></pipeline>"""


def test_a_sum_converts_values_that_a_maximum_passes_over(world):
    others = ["200", "007", "1_000", True]
    rows = [{"ts": 1772352000, "k": k, "v": v} for k, own in enumerate(others) for v in (0, own)]
    world.feed("in", rows, "in.jsonl")
    world.run(document(WINDOW))
    found = [(row["total"], float(row["hi"])) for row in world.rows("out")]
    assert found == [(200, 200), (7, 0), (1000, 0), (1, 0)]
