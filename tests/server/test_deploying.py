"""Documents that are deployed from a folder."""

import json

from support.shell import wait_until
from support.world import document

COPY = document('<pipeline from="in" to="out"><dedupe by="n"/></pipeline>')
NIGHTLY = document("").replace("<dscl>", '<dscl schedule="0 3 * * *">')


def test_a_folder_is_applied_whole_or_not_at_all_and_pruned(server, shell):
    def apply(*options, status=0):
        result = shell("apply", "flows", "--json", *options)
        assert result.returncode == status, result.stderr
        return {one["document"]: one["action"] for one in json.loads(result.stdout)}

    (flows := shell.folder / "flows").mkdir()
    shell.write("flows/copy.xml", COPY)
    shell.write("flows/nightly.xml", NIGHTLY)
    assert apply() == {"copy": "started", "nightly": "scheduled"}
    server.publish("in", [{"n": 1}])
    server.events("out", 1)

    shell.write("flows/copy.xml", COPY.replace('by="n"', 'by="m"'))
    shell.write("flows/a.xml", document(""))
    assert apply(status=1) == {"a": "started", "copy": "refused", "nightly": "unchanged"}
    assert server("GET", "/v1/runs/a").status == 404

    (flows / "copy.xml").unlink()
    shell.write("flows/moved.xml", COPY)
    assert 'add name="copy"' in shell("apply", "flows", "--prune").stderr
    (flows / "moved.xml").unlink()
    assert apply("--prune") == {"a": "started", "nightly": "unchanged", "copy": "forgotten"}
    assert server.run("copy", "10s")["state"] == "stopped"
    shell.write("flows/copy.xml", COPY)
    assert apply()["copy"] == "changed"
    server.publish("in", [{"n": 1}, {"n": 2}])
    assert server.events("out", 2) == [{"n": 1}, {"n": 2}]
    renamed = shell.write("other.xml", COPY.replace("<dscl>", '<dscl name="other">'))
    assert "adds to what 'out' has already" in shell("apply", renamed, "--dry-run").stdout
    assert shell("forget", "copy").returncode == 0
    assert server.run("copy", "10s")["state"] == "stopped"
    assert shell("forget", "a").returncode == 0
    assert [line.split()[0] for line in shell("documents").stdout.splitlines()] == [
        "name",
        "nightly",
    ]
    assert "cancelled: " in shell("cancel", "--all", "stopped").stdout
    assert server.run("copy")["state"] == "cancelled"


def test_apply_points_out_what_would_not_run(server, shell):
    server.register("crm", shell.endpoint())
    shell.write("d.xml", document('<invoke service="crn" operation="f"/>'))
    assert "did you mean 'crm'?" in shell("apply", "d.xml").stdout
    shell("cancel", "d")
    assert "its run is cancelled" in shell("apply", "d.xml").stdout


def test_check_knows_the_operator_s_names_without_their_secrets(shell):
    shell.write(
        "headrace.toml",
        'services.crm = { url = { env = "UNSET" }, operations.customer = "GET /c" }\nchannels.chat.url = { env = "UNSET" }',
    )
    stages = '<invoke service="crm" operation="custmer"/><alert name="a" when="true" to="chta"/>'
    streams = '<streams><stream name="in" source="plant"/></streams>'
    shell.write("a.xml", document(f'<pipeline from="in">{stages}</pipeline>', more=streams))
    said = shell("check", "a.xml").stderr
    assert all(hint in said for hint in ("'customer'?", "'chat'?", "[connectors.plant]"))
    for name in "ab":
        shell.write(f"{name}.xml", document("").replace("<dscl>", '<dscl name="same">'))
    assert "both named 'same'" in shell("check", ".").stderr


def test_a_change_beside_a_start_keeps_its_keys(server):
    def starting(factor):
        stages = f'<derive name="x">{factor}</derive><start workflow="w" key="id"/>'
        return document(
            f'<pipeline from="in" to="out">{stages}</pipeline>',
            more='<workflow name="w"><composition/></workflow>',
        )

    for factor in 1, 2:
        server.ok("PUT", "/v1/documents/d", starting(factor))
        server.publish("in", [{"id": 5}])
        wait_until(lambda factor=factor: len(server.events("out")) == factor)
    assert len(server.ok("GET", "/v1/runs?name=d.w")["runs"]) == 1
