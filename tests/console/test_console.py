"""The console in a real browser, on a real server."""

import re

import pytest
from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import expect

from support.shell import EXAMPLES, wait_until
from support.world import document

FLOW = """<dscl name="flow"><variables><variable name="total"/></variables><composition><parallel>
<pipeline activityID="watch" from="in"><alert name="hot" when="temp > 90" by="k"/></pipeline>
<sequence><wait signal="go"/><invok activityID="sum" service="math" operation="add" timeout="500ms">
<parameter name="a" expr="9007199254740992"/><parameter name="b" expr="1"/><result variable="total"/>
</invoke></sequence></parallel></composition></dscl>"""
NASTY = '<img src=x onerror="document.title=1">\'"`'


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def link(page, name):
    return page.get_by_role("link", name=name, exact=True)


def shows(page, words):
    expect(page.get_by_text(words).first).to_be_visible()


def paste(page, text):
    page.get_by_role("textbox", name="Document").click()
    page.keyboard.press("Control+a")
    page.context.grant_permissions(["clipboard-write"])
    page.evaluate("(text) => navigator.clipboard.writeText(text)", text)
    page.keyboard.press("Control+v")


def test_a_users_whole_path(console, server, shell):
    page = console
    server.register("math", dying := shell.endpoint(), ttl="1h")
    link(page, "Documents").click()
    link(page, "New document").click()
    paste(page, FLOW)
    shows(page, "Line 5: not well-formed XML")
    expect(button(page, "Apply")).to_have_count(0)
    paste(page, FLOW.replace("<invok ", "<invoke "))
    shows(page, "No problems")
    button(page, "What would change").click()
    shows(page, "Applying it would start a run")
    button(page, "Apply").click()
    expect(page.get_by_role("heading", name="flow")).to_be_visible()

    dying.process.kill()
    dying.process.wait()
    page.get_by_label("Signal").fill("go")
    button(page, "Send").click()
    expect(button(page, "Resume")).to_be_visible()
    shows(page, "The service math had no live endpoint")
    expect(page.locator("g.marked")).to_contain_text("sum")
    expect(page.locator("g.marked")).to_contain_text("CAUSE")
    server.register("math", shell.endpoint())
    button(page, "Resume").click()
    shows(page, "9007199254740993")

    server.publish("in", [{"k": 1, "temp": t} for t in (50, 60, 95)] + [{"k": 1, "temp": "hot"}])
    server.submit(
        document(
            "",
            more='<streams><stream name="in"><field name="temp" type="string"/></stream></streams>',
        )
    )
    link(page, "Streams").click()
    link(page, "Dead letters").click()
    button(page, "Replay").click()
    shows(page, "1 replayed")

    link(page, "Alerts").click()
    link(page, "hot").click()
    expect(
        page.get_by_role("img", name="The value around the moment that it fired")
    ).to_be_visible()
    button(page, "Silence").click()
    shows(page, "muted by")
    assert server.ok("GET", "/v1/silences")["silences"][0]["match"] == {
        "name": "hot",
        "document": "flow",
        "key.k": "1",
    }


def test_silencing_an_alert_whose_key_is_null_silences_no_other(console, server):
    rule = '<pipeline from="in"><alert name="hot" when="v > 0" by="k"/></pipeline>'
    server.submit(f"<dscl><composition>{rule}</composition></dscl>")
    server.publish("in", [{"k": "a", "v": 1}, {"k": None, "v": 1}])
    console.goto(f"{server.url}/#/alerts/{server.events('alerts', 2)[1]['id']}")
    button(console, "Silence").click()
    shows(console, "muted by")
    alerts = server.ok("GET", "/v1/alerts")["alerts"]
    assert [alert["key"] for alert in alerts if alert["muted_by"]] == [{"k": None}]


def test_applying_a_draft_keeps_the_values_and_asks_before_it_replaces_a_newer_version(
    console, server
):
    text = '<dscl name="d"><variables><variable name="v"/></variables><composition><wait signal="{}"/></composition></dscl>'
    run = server.ok("PUT", "/v1/documents/d?set=v=7", text.format("a"))["run"]
    console.goto(f"{server.url}/#/editor?run={run}")
    paste(console, text.format("mine"))
    shows(console, "A draft")
    server.ok("PUT", "/v1/documents/d?set=v=8", text.format("theirs"))
    console.reload()
    shows(console, "a version that has been replaced")
    with console.expect_event("dialog"):
        button(console, "Apply").click()
    shows(console, "waiting for the signal mine")
    assert server.run(run)["variables"] == {"v": 8}


def test_an_old_critical_alert_is_not_hidden_by_many_newer(console, server):
    rules = '<alert name="fire" when="k >= 0" severity="critical"/><alert name="warm" when="k > 0" by="k"/>'
    server.submit(document(f'<pipeline from="in">{rules}</pipeline>'))
    server.publish("in", [{"k": 0}])
    server.events("alerts", 1)
    server.publish("in", [{"k": k} for k in range(1, 61)])
    shows(console, "49 more")
    expect(link(console, "fire")).to_be_visible()


def test_a_link_signs_in_once_and_the_console_outlasts_a_restart(console, server):
    used = console.sign_in_link.rpartition("=")[2]
    assert server("POST", "/v1/sessions", token=used).status == 401
    link(console, "Runs").click()
    server.process.kill()
    shows(console, "The server does not answer")
    server.restart().submit(document(""), "name=later")
    expect(link(console, "later")).to_be_visible()
    expect(console.get_by_text("The server does not answer")).to_have_count(0)
    button(console, "Sign out").click()
    shows(console, "Sign in to Headrace")
    assert server.ok("GET", "/v1/tokens") == {"tokens": []}


def test_another_site_cannot_act_through_a_signed_in_browser(console, server, receiver):
    assert console.context.cookies() == []
    console.route(
        receiver.url + "/",
        lambda route: route.fulfill(body="<p>Elsewhere", content_type="text/html"),
    )
    console.goto(receiver.url)
    post = "([url, body]) => fetch(url, {method: 'POST', body, mode: 'no-cors', credentials: 'include'}).catch(() => 0)"
    console.evaluate(post, [f"{server.url}/v1/runs", document("")])
    assert server.ok("GET", "/v1/runs")["runs"] == []
    with server.connect("GET", "/", token=None).getresponse() as response:
        assert "frame-ancestors 'none'" in response.headers["Content-Security-Policy"]


def test_a_rule_is_added_and_a_cube_is_drilled_from_the_keyboard(console, server, receiver):
    server.register("ward", receiver)
    run = server.submit((EXAMPLES / "casualty.xml").read_text(), "set=rash=true")
    console.goto(f"{server.url}/#/runs/{run}")
    console.get_by_label("If").fill("rash")
    console.keyboard.press("Tab")
    console.keyboard.type("<assign variable='treatment'>'cream'</assign>")
    console.keyboard.press("Enter")
    assert receiver.taken(1) == [{"treatment": "cream"}]

    server.submit((EXAMPLES / "sales.xml").read_text())
    order = {"ts": "2026-03-01T00:00:00Z", "country": NASTY, "refunded": False}
    server.publish(
        "orders", [order | {"city": city, "amount": 2**53 + 1} for city in ("Oslo", "Bergen")]
    )
    console.goto(f"{server.url}/#/cubes")
    link(console, NASTY).press("Enter")
    link(console, "Oslo").press("Enter")
    console.reload()
    shows(console, "2026-01-01")
    shows(console, "9007199254740993")
    console.goto(f"{server.url}/#/query?sql=select 12345678901234567890.1::decimal(38, 1) - -0.02")
    shows(console, "12345678901234567890.12")


@pytest.fixture
def views(server, receiver):
    """The address of each view, with something in it, and words that show that it has loaded."""
    receiver.answer = lambda post: (500, {}, NASTY)
    server.register("s", receiver)
    failing = server.submit(
        document(
            '<invoke service="s" operation="op"><exceptionHandler><retry>1</retry></exceptionHandler></invoke>'
        )
    )
    server.ok("PUT", "/v1/documents/sales", (EXAMPLES / "sales.xml").read_text())
    server.submit(
        document(
            '<pipeline from="in"><alert name="hot" when="v > 0" by="k" message="{k}"/></pipeline>'
        ),
        "name=watch",
    )
    server.publish("in", [{"k": NASTY, "v": v, NASTY: 1} for v in (1, 0, 1)] + [NASTY])
    server.publish(
        "orders", [{"ts": "2026-03-01", "country": name, "amount": 1} for name in ("NO", NASTY)]
    )
    server.ok("POST", "/v1/silences", {"match": {"name": "other"}, "for": "1h", "note": NASTY})
    alert = next(
        alert["id"] for alert in reversed(server.events("alerts", 4)) if alert["name"] == "hot"
    )
    return {
        "": "headrace.run-failed", "runs": "watch", f"runs/{failing}": "↳ retry", "documents": "latest run",
        "documents/sales": "No problems",
        "services": "ready", "streams": "orders", "streams/in": "integer",
        "query?sql=select k, v from \"in\"": "img src", "cubes": "img src",
        "dead-letters": "img src", "alerts": "img src", f"alerts/{alert}": "Around the moment",
        "silences": "img src", "channels": "There are none",
    }  # fmt: skip


def test_every_view_is_accessible_keeps_text_as_text_and_fits_a_phone(console, server, views):
    axe = Axe()
    for path, words in views.items():
        console.goto(f"{server.url}/#/{path}")
        for scheme, width in ("light", 1280), ("dark", 375):
            console.emulate_media(color_scheme=scheme)
            console.set_viewport_size({"width": width, "height": 800})
            shows(console, words)
            faults = axe.run(console).response["violations"]
            assert [
                (path, f["id"], f["nodes"][0]["html"])
                for f in faults
                if f["impact"] in ("serious", "critical")
            ] == []
            assert console.evaluate("document.documentElement.scrollWidth") <= width, path
        assert console.locator("main img").count() == 0
    # axe reads the style sheets by a request of its own, which the policy refuses.
    console.errors[:] = [error for error in console.errors if "connect-src" not in error]


def test_a_read_only_token_sees_no_button_that_it_cannot_use(page, server, shell, views):
    page.goto(shell("console", "--read-only").stdout.strip())
    shows(page, "Read only")
    for path, words in views.items():
        page.goto(f"{server.url}/#/{path}")
        shows(page, words)
        assert {*page.get_by_role("button").all_inner_texts()} <= {
            "Sign out",
            "Filter",
            "Run",
            "Pause",
            "Try on the past",
        }


def test_the_demo_serves_a_console(page, shell):
    shell.env["BROWSER"] = "true"
    process = shell.start("demo", "--serve", stderr=None)
    page.goto(re.search(r"http\S+", process.stdout.readline())[0])
    shows(page, "too-hot")
    link(page, "headrace.run-failed").click()
    shows(page, "find-address succeeded but returned null")
    process.terminate()
    wait_until(lambda: process.poll() is not None)
    assert process.returncode == 0


def test_a_refused_apply_says_why_and_asks_for_each_consent(console, server):
    page = console
    copy = '<composition><pipeline from="in" to="out"/></composition>'
    run = server.submit(f'<dscl name="d">{copy}</dscl>')
    server.publish("in", [{"n": 0}])
    server.events("out", at_least=1)
    server.ok("POST", f"/v1/runs/{run}/cancel")
    link(page, "Documents").click()
    link(page, "New document").click()
    paste(page, f'<dscl name="d"><streams><stream name="in" retain="1h"/></streams>{copy}</dscl>')
    expect(page.get_by_role("group", name="Activity network")).to_contain_text("in-to-out")
    button(page, "Apply").click()
    shows(page, "would shorten that for its 1 stored events")
    shows(page, f"the cancelled run {run} has processed")
    button(page, "Apply, and shorten the retention").click()
    expect(button(page, "Apply, and repeat the output")).to_be_visible()
    assert server.ok("GET", "/v1/documents")["documents"] == []
    button(page, "Apply, and repeat the output").click()
    expect(page.get_by_role("heading", name="d", exact=True)).to_be_visible()
    assert len(server.events("out", at_least=2)) == 2
