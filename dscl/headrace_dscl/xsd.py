"""Generates an XML Schema for editors. It is looser than `headrace check`, which has the last word."""

import inspect

from lxml import etree
from lxml.builder import ElementMaker

from headrace_dscl.declare import Attribute, Children, Element, Text, Vocabulary, slots
from headrace_dscl.vocabulary import every_element

_NAMESPACE = "http://www.w3.org/2001/XMLSchema"
_xs = ElementMaker(namespace=_NAMESPACE, nsmap={"xs": _NAMESPACE})


def xsd(members: Vocabulary) -> str:
    """Return the text of a schema for every element in the vocabulary."""
    anything = _xs.any(processContents="skip", minOccurs="0", maxOccurs="unbounded")
    schema = _xs.schema(
        *_spellings("dscl", "Document"),
        *(_complex_type(element, members) for element in every_element(members)),
        _xs.complexType(
            _xs.sequence(anything),
            _xs.anyAttribute(processContents="skip"),
            name="Value",
            mixed="true",
        ),
    )
    return etree.tostring(schema, encoding="unicode", pretty_print=True)


def _spellings(name: str, type_name: str) -> list[etree._Element]:
    """Declare an element in its three usual spellings, as XML Schema cannot ignore letter case."""
    names = dict.fromkeys([name, name[0].upper() + name[1:], name.upper()])
    return [_xs.element(name=spelling, type=type_name) for spelling in names]


def _annotation(text: str) -> etree._Element:
    return _xs.annotation(_xs.documentation(text))


def _complex_type(element: type[Element], members: Vocabulary) -> etree._Element:
    children = []
    attributes = []
    has_text = False
    for slot in slots(element):
        match slot.source:
            case Children(family):
                for name, kind in members(family).items():
                    children += _spellings(
                        kind.xml_name() if issubclass(kind, Element) else name, kind.__name__
                    )
            case Text():
                has_text = True
            case Attribute(form, doc):
                values = (_xs.enumeration(value=option) for option in form.choices)
                attributes.append(
                    _xs.attribute(
                        _annotation(doc),
                        _xs.simpleType(_xs.restriction(*values, base="xs:string")),
                        name=slot.name,
                        use="required" if slot.required else "optional",
                    )
                )
    content = [_annotation(inspect.getdoc(element) or "")]
    if children:
        content.append(_xs.choice(*children, minOccurs="0", maxOccurs="unbounded"))
    return _xs.complexType(
        *content,
        *attributes,
        name=element.__name__,
        mixed=str(has_text).lower(),
    )
