"""Rows as Arrow tables. Everything here imports Arrow, and is meant to run on worker threads.

Types and tables:

- `schema.py`: the types of columns. `uniting.py` joins columns of different types exactly.
- `tables.py`: makes, combines and stores tables, and names their hidden columns.
- `decimals.py`, `times.py` and `zones.py`: convert columns to and from those kinds.

In and out:

- `json_parsing.py` parses JSON objects, which `lines.py` has cut, and `json_skimming.py` only some
  of their fields. `json_layout.py` and `json_scalars.py` are its fast path. `jsonrows.py` writes them.
- `event_json.py`: writes events for readers outside, with only the fields that each has.
- `null_padding.py`: tells absent fields from null fields, by the marks of `null_marks.py`.
  `object_tags.py` and `computed_objects.py` do so within objects that stages pick or compute.
- `importing.py`: converts typed tables from outside.

Keys:

- `key_parts.py`: the one text that equal values have.
- `columns.py`: keys, their hashes, and operations by key.

Expressions:

- `projection.py`: evaluates a stage's expressions on a table. `spellings.py` finds a name's column.
- `sandboxed.py`: does that in the sandbox, whose processes run `sandbox_worker.py`.
- `footprint.py`: decides between the two. `value_sizes.py` measures values, and limits a result.
- `json_decimals.py`: keeps a decimal within JSON a decimal.
- `duck.py`: runs a query in DuckDB, to which `time_functions.py` and `time_casts.py` give our reader
  of times.
- `stepwise.py`: evaluates one operation at a time, on columns that `splitting.py` has split by kind.
  `row_sets.py` has its operands and results.
- `predicates.py`: computes the simplest conditions with Arrow alone.
- `sharing.py`: lets all readers of a batch share what one of them computes from its columns.
"""
