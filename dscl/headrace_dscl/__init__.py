"""The language: read a document, check it, and compile it to an activity network."""
