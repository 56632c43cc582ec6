"""The one XML parser: bytes to a tree of plain tags, and edits to those bytes."""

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
    """An XML element with namespaces and comments gone."""

    name: str
    attributes: list[tuple[str, str]]
    text: str
    children: list["Tag"]
    line: int
    order: int


class Edit(Struct):
    drop: tuple[str, ...] = ()
    """Attributes, by their names in lower case."""
    put: dict[str, str] = {}
    text: str = ""
    inside: bytes = b""
    """An element to add as its last child."""
    beside: bytes = b""
    """An element to add after it."""


def _parser(keep_comments: bool = False) -> etree.XMLParser:
    return etree.XMLParser(
        resolve_entities=False, no_network=True, remove_comments=not keep_comments, remove_pis=True
    )


def edited(source: bytes, edits: Mapping[int, Edit]) -> bytes:
    """A document that has been parsed before, with changes to the elements of those numbers."""
    root = etree.fromstring(source, _parser(keep_comments=True))
    for order, element in enumerate(list(root.iter(etree.Element))):
        if edit := edits.get(order):
            gone = {*edit.drop, *map(str.lower, edit.put)}
            kept = {k: v for k, v in element.items() if k.rpartition("}")[2].lower() not in gone}
            element.attrib.clear()
            element.attrib.update(edit.put | kept)
            if edit.text:
                element.text, element[:] = edit.text, []
            for added, add in (edit.inside, element.append), (edit.beside, element.addnext):
                if added:
                    add(etree.fromstring(added, _parser()))
    return etree.tostring(root.getroottree(), encoding="utf-8") + b"\n"


def render(root: Tag) -> bytes:
    """Tags as XML. It numbers them as parsing that would."""

    def element(tag: Tag) -> etree._Element:
        tag.order, made = next(numbers), etree.Element(tag.name, dict(tag.attributes))
        made.text = tag.text if tag.text.strip() else None
        made.extend(map(element, tag.children))
        return made

    numbers = itertools.count()
    return etree.tostring(element(root), encoding="utf-8", pretty_print=True)


def parse(source: bytes, file: str) -> Tag:
    def refuse(line: int, message: str, hint: str) -> DocumentError:
        return DocumentError(file, [Problem(line, message, hint)])

    def plain(element: etree._Element, depth: int) -> Tag:
        line, order = element.sourceline or 1, next(numbers)
        if depth > DEPTH_MAX:
            message = f"elements are nested more than {DEPTH_MAX} deep"
            raise refuse(line, message, "move the inner part to a <workflow>")
        attributes = [
            (name.rpartition("}")[2], value)
            for name, value in element.items()
            if name not in _EDITOR_NAMESPACES
        ]
        text = (element.text or "") + "".join(child.tail or "" for child in element)
        children = [plain(child, depth + 1) for child in element]
        return Tag(str(element.tag).rpartition("}")[2], attributes, text, children, line, order)

    if len(source) > DOCUMENT_BYTES_MAX:
        message = f"the document is larger than {DOCUMENT_BYTES_MAX >> 20} MiB"
        raise refuse(1, message, "pass large data as a stream")
    parser, numbers = _parser(), itertools.count()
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
    return plain(root, 1)
