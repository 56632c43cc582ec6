"""A third party's stage: the one in the docs, in a package of its own."""

import re

from support.world import document, read_lines


def test_a_stage_in_a_package_of_its_own_is_checked_and_run(shell):
    shell.install_example(
        "docs/how-to/write-a-stage.md", "headrace.stages", "number = numbering:Number"
    )

    wrong = shell(
        "check",
        shell.write("d.xml", document('<pipeline from="in"><numbr/><number ass="n"/></pipeline>')),
    )
    assert re.findall("hint: (.*)", wrong.stderr) == [
        "did you mean 'as'?",
        "did you mean 'number'?",
    ]
    assert 'name="number"' in shell("schema").stdout
    shell.write("in.jsonl", '{"a": 1}\n' * 300_000)
    shell.write("d.xml", document('<pipeline from="in" to="out"><number as="n"/></pipeline>'))
    shell.run("d.xml", "--input=in=in.jsonl", "--output=out=out.jsonl")
    assert [row["n"] for row in read_lines(shell.folder / "out.jsonl")] == list(range(300_000))
