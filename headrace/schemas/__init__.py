"""The types of the API's responses, by topic.

Each response has one definition. mypy checks the code that builds the response against it, the
OpenAPI document takes its schema from it, and the client and the command line read by it. The
types are TypedDicts, because `Client` and `embed` give their users plain dictionaries. Their
docstrings become the descriptions in the OpenAPI document.

This package is below the node, the API and the client, and imports nothing that is slow to load.
"""
