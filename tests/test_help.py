"""`headrace --help`."""

import re

from headrace.cli.main import commands


def test_help_lists_each_command_once_under_its_topic(shell):
    text = shell("--help").stdout.partition("Show this message and exit.\n\n")[2]
    sections = {
        block.partition(":")[0]: re.findall(r"(?m)^  (\S+)", block) for block in text.split("\n\n")
    }
    assert sorted(name for names in sections.values() for name in names) == sorted(
        commands.commands
    )
    assert {"submit", "status", "cancel"} <= {*sections["Runs"]}
    assert sections["Backups"] == ["backup", "verify", "restore"]
    assert "..." not in text
