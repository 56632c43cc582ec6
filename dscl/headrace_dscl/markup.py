"""The one XML parser for documents. It turns bytes into a tree of plain tags, and edits those
bytes.

Documents are untrusted input. The parser resolves no entities, fetches nothing, refuses a DOCTYPE,
and limits size and depth.
"""

import itertools
from collections.abc import Mapping

from lxml import etree
from msgspec import Struct

from headrace_dscl.errors import DocumentError, Problem

DOCUMENT_BYTES_MAX = 16 * 2**20
DEPTH_MAX = 64
_EDITOR_NAMESPACES = (
    "{http://www.w3.org/2001/XMLSchema-instance}schemaLocation",
    "{http://www.w3.org/2001/XMLSchema-instance}noNamespaceSchemaLocation",
)
_SYNTAX_HINTS = {
    "ERR_LT_IN_ATTRIBUTE": "write < as &lt; in an attribute",
    "ERR_NAME_REQUIRED": "write < as &lt; and & as &amp; in text",
    "ERR_ENTITYREF_SEMICOL_MISSING": "write & as &amp;",
    "ERR_TAG_NAME_MISMATCH": "close each element, innermost first",
    "ERR_DOCUMENT_EMPTY": "a document starts with <dscl>",
}


class Tag(Struct):
    """An XML element without its namespaces and comments."""

    name: str
    attributes: list[tuple[str, str]]
    text: str
    children: list[Tag]
    line: int
    order: int
    """The element's index in document order."""


class Edit(Struct):
    """The changes to make to one XML element."""

    drop: tuple[str, ...] = ()
    """The attributes to remove, by their names in lower case."""
    put: dict[str, str] = {}
    """The attributes to set."""
    text: str = ""
    """Text that replaces all of the element's content, unless this is empty."""
    inside: bytes = b""
    """An element to add as its last child."""
    beside: bytes = b""
    """An element to add after it."""


def _parser(keep_comments: bool = False) -> etree.XMLParser:
    return etree.XMLParser(
        resolve_entities=False, no_network=True, remove_comments=not keep_comments, remove_pis=True
    )


def edited(source: bytes, edits: Mapping[int, Edit]) -> bytes:
    """Apply edits, which are keyed by `Tag.order`, to a document that is known to parse."""
    root = etree.fromstring(source, _parser(keep_comments=True))
    for order, element in enumerate(list(root.iter(etree.Element))):
        if edit := edits.get(order):
            _apply(edit, element)
    return etree.tostring(root.getroottree(), encoding="utf-8") + b"\n"


def _apply(edit: Edit, element: etree._Element) -> None:
    removed = {*edit.drop, *map(str.lower, edit.put)}
    kept = {
        name: value
        for name, value in element.items()
        if name.rpartition("}")[2].lower() not in removed
    }
    element.attrib.clear()
    element.attrib.update(edit.put | kept)
    if edit.text:
        element.text = edit.text
        element[:] = []
    if edit.inside:
        element.append(etree.fromstring(edit.inside, _parser()))
    if edit.beside:
        element.addnext(etree.fromstring(edit.beside, _parser()))


def render(root: Tag) -> bytes:
    """Write tags as XML, and set each tag's `order` to what parsing that XML would give."""

    def element(tag: Tag) -> etree._Element:
        tag.order = next(numbers)
        made = etree.Element(tag.name, dict(tag.attributes))
        made.text = tag.text if tag.text.strip() else None
        made.extend(map(element, tag.children))
        return made

    numbers = itertools.count()
    return etree.tostring(element(root), encoding="utf-8", pretty_print=True)


def parse(source: bytes, file: str) -> Tag:
    """Return a document's root tag, or raise `DocumentError`. `file` names it in messages."""

    def refuse(line: int, message: str, hint: str) -> DocumentError:
        return DocumentError(file, [Problem(line, message, hint)])

    def to_tag(element: etree._Element, depth: int) -> Tag:
        line = element.sourceline or 1
        order = next(numbers)
        if depth > DEPTH_MAX:
            message = f"elements are nested more than {DEPTH_MAX} deep"
            raise refuse(line, message, "move the inner part to a <workflow>")
        attributes = [
            (name.rpartition("}")[2], value)
            for name, value in element.items()
            if name not in _EDITOR_NAMESPACES
        ]
        text = (element.text or "") + "".join(child.tail or "" for child in element)
        children = [to_tag(child, depth + 1) for child in element]
        return Tag(str(element.tag).rpartition("}")[2], attributes, text, children, line, order)

    if len(source) > DOCUMENT_BYTES_MAX:
        message = f"the document is larger than {DOCUMENT_BYTES_MAX >> 20} MiB"
        raise refuse(1, message, "pass large data as a stream")
    parser = _parser()
    numbers = itertools.count()
    try:
        root = etree.fromstring(source, parser)
    except etree.XMLSyntaxError as error:
        first = next(iter(parser.error_log), None)
        if first is None:
            raise refuse(1, f"not well-formed XML: {error}", "start with <dscl>") from None
        hint = _SYNTAX_HINTS.get(first.type_name, "look at the tags and quotes around here")
        raise refuse(first.line, f"not well-formed XML: {first.message.strip()}", hint) from None
    if root.getroottree().docinfo.doctype:
        raise refuse(1, "a DOCTYPE is not allowed", "remove it, and write entities out")
    return to_tag(root, 1)
