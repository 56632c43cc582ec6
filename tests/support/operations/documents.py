"""The documents that the simulated operator deploys.

    in.jsonl --> in --[feed]--> out --> out.jsonl
                  `---[tally, each minute]--> tallied
             labels ---' (lookup)
    jobs --[chore]--> children          left.jsonl --> left      right.jsonl --> right
    sizes --[greedy]--> measured

The first three named documents give `in` and `labels` a retention, and so compete for it.
"""

from dataclasses import dataclass

from support.world import document

RETAINED = ("in", "labels")
SIDES = ("left", "right")
"""The streams of the two unnamed documents."""
ALERT_EVERY = 5

_SLOW_STAGE = '<invoke activityID="slow" service="s" operation="rows"/>'
"""It comes before all that an edition changes, as a changed call in flight makes dead letters."""
_HOLD_INSTANCE = '<createService service="s"/><wait for="{}s"/>'


@dataclass(frozen=True)
class Version:
    """One version of a named document."""

    name: str
    text: str
    retain_s: dict[str, int]
    """By stream, the retention that the text gives."""


def feed(edition, retain_s, start):
    """An endless pipeline from a followed file to a file sink, with an alert for some lines."""
    streams = _stream("in", retain_s, 'source="in"') + '<stream name="out" sink="out"/>'
    composition = f"""
        <pipeline activityID="copy" from="in" to="out" start="{start}">
          {_SLOW_STAGE}<derive name="edition">{edition}</derive>
          <alert activityID="round" name="round" when="n % {ALERT_EVERY} = 0" by="n"/>
        </pipeline>"""
    return _version("feed", composition, streams, retain_s)


def tally(edition, retain_s):
    """A scheduled document, each run of which labels the lines that have come since the last."""
    composition = f"""
        <pipeline activityID="copy" from="in" to="tallied" start="last-run" until="caught-up">
          {_SLOW_STAGE}<derive name="edition">{edition}</derive>
          <lookup from="labels" on="n" as="found"/>
        </pipeline>"""
    streams = _stream("labels", retain_s)
    return _version("tally", composition, streams, retain_s, attributes='schedule="* * * * *"')


def chore(retain_s):
    """A finite workflow that holds an instance, as does each child that it starts."""
    child = (
        f'<workflow name="child"><composition>{_HOLD_INSTANCE.format(25)}</composition></workflow>'
    )
    composition = f"""{_HOLD_INSTANCE.format(5)}
        <pipeline from="jobs" until="caught-up"><start workflow="child" key="job"/></pipeline>
        <wait for="15s"/>"""
    streams = "".join(_stream(name, retain_s) for name in RETAINED)
    return _version("chore", composition, streams, retain_s, more=child)


def greedy(edition):
    """An endless pipeline whose expression takes as much memory as each row asks for."""
    composition = f"""
        <pipeline activityID="copy" from="sizes" to="measured" start="last-run">
          <derive name="edition">{edition}</derive><derive name="length">len(range(size))</derive>
        </pipeline>"""
    return _version("greedy", composition, "", {})


def unnamed(side):
    """A document with no name, whose run only waits, and so keeps a source connected."""
    streams = f'<streams><stream name="{side}" source="{side}"/></streams>'
    return document('<wait signal="never"/>', f"side:string={side}", streams)


def _stream(name, retain_s, more=""):
    retain = f'retain="{retain_s[name]}s"' if name in retain_s else ""
    return f'<stream name="{name}" {retain} {more}/>'


def _version(name, composition, streams, retain_s, attributes="", more=""):
    text = document(composition, more=f"<streams>{streams}</streams>{more}")
    return Version(name, text.replace("<dscl>", f'<dscl name="{name}" {attributes}>'), retain_s)
