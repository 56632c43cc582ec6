"""Rewrites a query so that mixed values and decimals mean in it what they mean in an expression.

A field whose type drifts is a column of JSON, which DuckDB would order and compare as text. Its
VARIANT is no help, as that puts every double above every integer and keeps 7 apart from 7.0.

One rule holds for each operation whose operand has JSON at any depth: the operation is rewritten, or
it is listed as one that only passes values on, or else the query is refused. An operand whose type
cannot be found counts as JSON. So a function that nobody has thought of is refused, and never wrong.

Arithmetic on decimals is rewritten too, where DuckDB's own would overflow or give a double.

- `walk.py` goes through a query's tree from the leaves up, and `operand_types.py` tells the types.
- `operators.py`, `calls.py` and `clauses.py` hold the rule's cases, and edit the tree by `editor.py`.
- `grouping.py` makes "7" and 7 one group, and `alternatives.py` converts text in `coalesce` and the like.
- `range_checks.py` notices where doubles round integers within a query.
- `pivots.py` keeps a rewritten aggregate in the form that PIVOT takes.
- `mixed_decimals.py` keeps the decimals among mixed values exact.
- `using.py` rewrites a join by USING between columns of different kinds.
- `numbers.py`, `decimal_members.py`, `times.py` and `order.py` write the SQL, for cubes too.
"""
