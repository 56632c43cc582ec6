"""The driver for pipelines. Importing it imports Arrow and DuckDB."""
