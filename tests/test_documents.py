"""Reading and checking documents, and what is made from their declarations."""

import re
import sys

import pytest
from lxml import etree

from headrace_dscl.errors import DocumentError
from support.shell import EXAMPLES, ROOT
from support.world import compiled, document


def test_check_reports_every_problem_at_once_with_line_and_hint(shell):
    shell.write(
        "bad.xml",
        """<dscl>
          <variables><variable name="total"><value type="int">many</value></variable></variables>
          <composition>
            <invok service="a" operation="b"/>
            <invoke service="a" operaton="b" timeout="5"/>
            <assign variable="totl">1 +</assign>
            <pipeline from="in"><derive name="m">avg(x)</derive></pipeline>
          </composition>
        </dscl>""",
    )
    result = shell("check", "bad.xml")
    found = re.findall(r"bad.xml:(\d+): .*\n  hint: (.+)", result.stderr)
    assert result.returncode == 2
    assert [int(line) for line, _ in found] == [2, 4, 5, 5, 6, 6, 7]
    for hint in [
        "did you mean 'invoke'?",
        "did you mean 'operation'?",
        "did you mean 'total'?",
        "<window>",
        "250ms",
    ]:
        assert hint in result.stderr


SET_X = '<assign variable="x">1</assign>'
WINDOW = '<window time="t" size="1m"/>'


@pytest.mark.parametrize(
    ("composition", "said"),
    [
        (f"<parallel>{SET_X}<sequence>{SET_X}</sequence></parallel>", "also written"),
        (f'<loop over="[1]" as="i" concurrency="2">{SET_X}</loop>', "would all write"),
        (
            '<parallel><fail activityID="a" after="b"/><fail activityID="b" after="a"/></parallel>',
            "wait for each other",
        ),
        (
            '<parallel><fail activityID="first"/><fail after="frist"/></parallel>',
            "did you mean 'first'",
        ),
        ('<fail activityID="a"/><fail after="a"/>', "no meaning here"),
        ('<fail activityID="a"/><fail activityID="a"/>', "also on line"),
        (f'<pipeline from="in">{WINDOW}{WINDOW}</pipeline>', "give one an activityID"),
        ('<filter where="true"/>', "in a <pipeline>"),
        ('<pipeline from="in"><filter where="a > $y"/></pipeline>', "no variable is named 'y'"),
        (
            '<pipeline from="in"><window size="1m"><aggregate name="a">v</aggregate></window></pipeline>',
            "many values",
        ),
        ('<invoke operation="o"/>', "exactly one of"),
        ('<invoke instance-name="c" operation="o"/>', "no instance"),
        ('<call workflow="w"/>', "no workflow"),
        ("<fail><exceptionHandler><deadLetter/></exceptionHandler></fail>", "only a stage"),
        ('<fail><exceptionHandler on="timeuot"/></fail>', "did you mean 'timeout'"),
        ('<loop while="x < 1"/>', "&lt;"),
        ("<sequence>" * 70 + "</sequence>" * 70, "64 deep"),
    ],
)
def test_problems(composition, said):
    with pytest.raises(DocumentError, match=re.escape(said)):
        compiled(document(composition, "x"))


def test_ordered_branches_may_write_one_variable():
    body = '<assign activityID="a" variable="x">1</assign><fail activityID="b" after="a"/><assign after="b" variable="x">2</assign>'
    assert "assign-x" in compiled(document(f"<parallel>{body}</parallel>", "x")).steps


@pytest.mark.parametrize(
    "text",
    [
        '<!DOCTYPE d [<!ENTITY e "x">]><dscl><composition/></dscl>',
        "",
        "<dscl>",
        "<other/>",
        "<dscl/>",
    ],
)
def test_what_is_no_document_is_refused(text):
    with pytest.raises(DocumentError, match="hint: "):
        compiled(text)


def test_letter_case_and_namespaces_are_ignored_and_values_nest(world):
    run = world.run("""<d:DSCL xmlns:d="urn:x"><d:Variables>
        <Variable NAME="p"><Value><name type="xsd:string">Ada</name>
          <scores type="int[]"><item>1</item><item>2</item></scores></Value></Variable>
        <variable name="t"><value type="dateTime">2026-03-01T12:00:00+01:00</value></variable>
      </d:Variables><Composition><WAIT For="PT1M30S"/></Composition></d:DSCL>""")
    assert run["variables"] == {"p": {"name": "Ada", "scores": [1, 2]}, "t": "2026-03-01T11:00:00Z"}
    assert round(world.elapsed) == 90


def test_a_neighbour_changes_no_derived_id():
    stages = '<window time="t" size="1m" by="k"/><alert name="a" when="true"/>'
    before = compiled(document(f'<pipeline from="in">{stages}</pipeline>'))
    after = compiled(document(f'<fail/><pipeline from="in"><window size="5s"/>{stages}</pipeline>'))
    assert set(before.steps) < set(after.steps)


def test_the_schema_takes_the_examples_and_refuses_a_misspelling(shell):
    schema = etree.XMLSchema(etree.fromstring(shell("schema").stdout))
    for example in map(etree.parse, EXAMPLES.glob("*.xml")):
        if example.getroot().tag != "workflowSpec":
            schema.assertValid(example)
    assert not schema.validate(etree.fromstring(document('<invoke service="a" operaton="b"/>')))


def test_the_graph_follows_after_and_keeps_names_as_text(shell):
    body = '<fail activityID="a"/><fail activityID="b&quot;]&lt;i>" after="a"/>'
    chart = shell("graph", shell.write("d.xml", document(f"<parallel>{body}</parallel>"))).stdout
    nodes = {label: node for node, label in re.findall(r'(n\d+)\["(.*)"\]', chart)}
    assert chart.startswith("flowchart")
    assert f"{nodes['fail: a']} --> {nodes['fail: b#34;]#60;i#62;']}" in chart


def test_the_reference_page_is_up_to_date(shell):
    made, _ = shell.spawn(sys.executable, ROOT / "scripts/make_reference.py").communicate()
    assert (ROOT / "docs/reference/elements.md").read_text() == made
