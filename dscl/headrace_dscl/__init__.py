"""DSCL, the XML language in which workflows and pipelines are written.

`network.Network` is the entry point. It compiles a document in four steps: `markup` parses the XML
into tags, `reader` turns the tags into the typed elements of `elements/`, `network` gives each step
an id, and `checks` and `recovery` validate the whole. `declare` explains how to declare a new
element, and `expressions/` holds the SQL subset that attributes use. Nothing in this package runs a
document.
"""
