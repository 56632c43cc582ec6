"""Finds the records that the installed Headrace stores, and gives their fields and tags.

`python tests/stored/records.py > tests/stored/VERSION.records.json` keeps those of a release.
"""

import ast
import importlib
import json
from pathlib import Path

import msgspec
from msgspec import inspect

PACKAGES = "headrace", "headrace_services", "headrace_engine"
_RECORDS = inspect.StructType | inspect.NamedTupleType


def modules():
    """Each one's name and source."""
    for package in PACKAGES:
        root = Path(importlib.import_module(package).__file__).parent
        for path in sorted(root.rglob("*.py")):
            yield ".".join(path.relative_to(root.parent).with_suffix("").parts), path.read_text()


def _types_read(source):
    """Yield TYPE of `tree.get(key, TYPE)`, and of `decode(…, type=TYPE)` where keyed state is put."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
            if node.func.attr == "get" and len(node.args) == 2:
                yield node.args[1]
            elif node.func.attr == "decode" and "state.put(" in source:
                yield from (keyword.value for keyword in node.keywords if keyword.arg == "type")


def _stored_types():
    for name, source in modules():
        for expression in _types_read(source):
            for node in ast.walk(expression):
                if isinstance(node, ast.Name) and node.id.lstrip("_")[:1].isupper():
                    found = getattr(importlib.import_module(name), node.id, None)
                    if isinstance(found, type) and issubclass(found, msgspec.Struct | tuple):
                        yield found


def _collect(kind, found):
    if isinstance(kind, _RECORDS):
        if kind.cls in found:
            return
        found[kind.cls] = {
            "class": f"{kind.cls.__module__}.{kind.cls.__name__}",
            "tag": getattr(kind, "tag", None),
            "is_array": getattr(kind, "array_like", True),
            "fields": [field.encode_name for field in kind.fields],
            "required": [field.encode_name for field in kind.fields if field.required],
        }
    for value in msgspec.structs.astuple(kind):
        for inner in value if isinstance(value, tuple) else [value]:
            if isinstance(inner, inspect.Type | inspect.Field):
                _collect(inner, found)


def records():
    found = {}
    for stored in _stored_types():
        _collect(inspect.type_info(stored), found)
    return sorted(found.values(), key=lambda record: record["class"])


if __name__ == "__main__":
    print("[\n" + ",\n".join(map(json.dumps, records())) + "\n]")
