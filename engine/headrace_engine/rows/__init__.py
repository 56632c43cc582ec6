"""Rows as Arrow tables. Everything here imports Arrow, and is meant to run on worker threads.

Each module imports only those before it in this list:

- `schema.py`: the types of columns.
- `duck.py`: runs a query on some columns in DuckDB.
- `jsonrows.py`: writes rows as JSON.
- `tables.py`: makes, combines and stores tables, and names their hidden columns.
- `lines.py`: text as a column of lines.
- `json_parsing.py`: parses JSON objects into tables.
- `columns.py`: keys, their hashes, and operations by key.
- `projection.py`: evaluates a stage's expressions on a table.
- `predicates.py`: computes the simplest conditions with Arrow alone.
- `sharing.py`: lets all readers of a batch share what one of them computes from its columns.
"""
