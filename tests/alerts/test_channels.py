"""Each kind of channel against what is at its other end: TLS, proxies, incidents and Alertmanager."""

import json
import shutil
import ssl
import urllib.request
from contextlib import closing, suppress

import pytest
import trustme
from aiosmtpd.controller import Controller

from support.alerting import NASTY, channel, configured, free_port, rule, serving
from support.receiver import Receiver, tls_for
from support.shell import needs, wait_until
from support.world import document


@pytest.fixture
def authority(shell):
    """One that Headrace trusts. No proxy of the test's own environment applies."""
    authority = trustme.CA()
    authority.cert_pem.write_to_path(path := str(shell.folder / "ca.pem"))
    shell.env = {name: v for name, v in shell.env.items() if not name.lower().endswith("_proxy")}
    shell.env |= {"SSL_CERT_FILE": path, "REQUESTS_CA_BUNDLE": path}
    return authority


@pytest.fixture
def proxy(shell, authority):
    """It stands in for every host but 127.0.0.1, so no request leaves the machine."""
    with closing(Receiver(authority)) as proxy:
        shell.env |= {"HTTP_PROXY": proxy.url, "HTTPS_PROXY": proxy.url, "NO_PROXY": "127.0.0.1"}
        yield proxy


def test_webhooks_and_apprise_use_tls_and_check_the_certificate(shell, authority):
    with (
        closing(Receiver(authority, tls=True)) as trusted,
        closing(Receiver(trustme.CA(), tls=True)) as stranger,
    ):
        urls = {
            "hook": f"{trusted.url}/hook",
            "chat": trusted.url.replace("https", "jsons") + "/chat",
            "bad_hook": f"{stranger.url}/hush",
            "bad_chat": stranger.url.replace("https", "jsons") + "/hush",
        }
        server = serving(shell, configured(**urls), rule(" ".join(urls)))
        server.publish("in", [{"k": 1, "v": 1}])
        assert trusted.taken(1, "/hook")[0]["message"] == "1 is at 1"
        (message,) = trusted.taken(1, "/chat")
        assert (message["title"], message["type"]) == ("[firing] hot k=1", "warning")
        wait_until(lambda: all(channel(server, n)["reason"] for n in ("bad_hook", "bad_chat")))
        assert channel(server, "bad_hook")["reason"].startswith(
            "cannot connect (its certificate is refused"
        )
        assert stranger.posts == []


def test_mail_uses_tls_and_checks_the_certificate(shell, authority):
    recipients = []

    class Handler:
        async def handle_DATA(self, server, session, envelope):
            recipients.extend(envelope.rcpt_tos)
            return "250 OK"

    servers = {
        "starttls": {"tls_context": tls_for(authority, "127.0.0.1"), "require_starttls": True},
        "ssl": {"ssl_context": tls_for(authority, "127.0.0.1")},
        "stranger": {"tls_context": tls_for(trustme.CA(), "127.0.0.1")},
    }
    controllers, urls = [], {}
    try:
        for name, options in servers.items():
            controllers.append(Controller(Handler(), "127.0.0.1", port := free_port(), **options))
            controllers[-1].start()
            mode = "ssl" if name == "ssl" else "starttls"
            urls[name] = (
                f"mailtos://127.0.0.1:{port}?from=h@a.example&to={name}@a.example&mode={mode}"
            )
        server = serving(shell, configured(**urls), rule(" ".join(urls)))
        server.publish("in", [{"k": 1, "v": 1}])
        wait_until(lambda: len(recipients) == 2 and channel(server, "stranger")["reason"])
    finally:
        for controller in controllers:
            controller.stop()
    assert sorted(recipients) == ["ssl@a.example", "starttls@a.example"]


def test_webhooks_obey_the_proxy_variables_and_ignore_netrc(shell, proxy, receiver):
    shell.write(".netrc", "default login me password private\n")
    urls = {
        "plain": "http://hook.example/plain",
        "secure": "https://kim:word@hook.example/secure",
        "near": receiver.url,
    }
    serving(shell, configured(**urls), rule(" ".join(urls))).publish("in", [{"k": 1, "v": 1}])
    proxy.taken(2)
    receiver.taken(1)
    assert {post.path: post.headers.get("Authorization") for post in proxy.posts} == {
        "http://hook.example/plain": None,
        "/secure": "Basic a2ltOndvcmQ=",
    }
    assert "Authorization" not in receiver.posts[0].headers | proxy.tunnels[0].headers


def test_a_410_disables_a_webhook_until_it_is_tested(shell, receiver):
    receiver.answer = lambda post: 410 if post.path == "/ops" and len(gone()) == 1 else 200

    def gone():
        return [post for post in receiver.posts if post.path == "/ops"]

    config = configured(ops=f"{receiver.url}/ops", clock=f"{receiver.url}/clock")
    server = serving(shell, config + 'remind = "1s"', rule("ops clock"))
    server.publish("in", [{"k": 1, "v": 1}])
    wait_until(lambda: channel(server)["reason"])
    server.publish("in", [{"k": 2, "v": 1}])
    receiver.taken(4, "/clock")  # Reminders come later than a retry would.
    assert (len(gone()), channel(server)["undelivered"]) == (1, 2)
    assert "410 Gone, so it is disabled" in channel(server)["reason"]
    shell("alerts", "test", "ops")
    assert len(receiver.taken(3, "/ops")) == 3


class Incidents:
    """Keeps incidents as PagerDuty's Events API and Opsgenie's Alert API do."""

    def __init__(self):
        self.open, self.opened, self.repeats = {}, [], 0

    def __call__(self, post):
        body = post.json
        if post.path == "/v2/enqueue":
            if body["event_action"] == "resolve":
                self.open.pop(body["dedup_key"], None)
            elif len(body["payload"]["summary"]) > 1024:
                return 400
            else:
                self._trigger(body.get("dedup_key"), body["payload"]["severity"])
        elif post.path.endswith("/v2/alerts"):
            if len(body["message"]) > 130:
                return 422
            self._trigger(body.get("alias"), body["priority"])
        elif post.path.endswith("/close?identifierType=alias"):
            self.open.pop(post.path.split("/")[-2], None)
        # Both answer before they look, and the id of a request is not that of an alert.
        return 202, {}, {"requestId": "a-request"}

    def _trigger(self, key, level):
        if key in self.open:
            self.repeats += 1
        else:
            self.open[key or object()] = level
            self.opened.append(level)


def test_a_resolve_closes_the_incident_that_its_firing_opened(shell, proxy):
    urls = {"pd": "pagerduty://routing@key", "og": "opsgenie://key", "jsm": "jira://key"}
    hosts = {
        host: Incidents()
        for host in ("events.pagerduty.com", "api.opsgenie.com", "api.atlassian.com")
    }
    proxy.answer = lambda post: hosts[post.headers["Host"]](post)
    config = "".join(
        configured(**{name: url}) + 'every = "0s"\nremind = "1s"\n' for name, url in urls.items()
    )
    rules = "".join(
        f'<alert name="{level}" when="{level}" by="k" severity="{level}" to="pd og jsm"/>'
        for level in ("info", "critical")
    )
    server = serving(shell, config, document(f'<pipeline from="in">{rules}</pipeline>'))
    long = "k" * 2000
    server.publish(
        "in", [{"k": "a", "info": True}, *({"k": k, "critical": True} for k in ("b", long))]
    )
    wait_until(lambda: all(host.repeats >= 3 for host in hosts.values()))
    server.restart()
    server.publish("in", [{"k": "a", "info": False}, {"k": long, "critical": False}])
    wait_until(lambda: all(len(host.open) == 1 for host in hosts.values()))
    (firing,) = server.ok("GET", "/v1/alerts")["alerts"]
    assert [[*host.open] for host in hosts.values()] == [[firing["id"]]] * 3
    assert [sorted(host.opened) for host in hosts.values()] == [
        ["critical", "critical", "info"],
        ["P1", "P1", "P5"],
        ["P1", "P1", "P5"],
    ]


def test_other_services_that_keep_incidents_get_one_key_and_their_word_for_a_resolve(shell, proxy):
    token, uuid = "a" * 32, "01234567-89ab-4def-8123-456789abcdef"
    services = {
        "amonit": (f"amonit://{token}@team", "alias", "action", "resolve"),
        "firehydrant": (f"firehydrant://{token}", "idempotency_key", "status", "CLOSED"),
        "goalert": (f"goalerts://goalert.example/{uuid}", "dedup", "action", "close"),
        "ilert": (f"ilert://{token}", "alertKey", "eventType", "RESOLVE"),
        "incidentio": (
            f"incidentio://{'A' * 26}/{token}",
            "deduplication_key",
            "status",
            "resolved",
        ),
        "opsimate": (f"opsimates://{token}@opsimate.example", "id", "status", "resolved"),
        "pagertree": ("pagertree://int_abcdefghijk", "id", "event_type", "resolve"),
        "signl4": (f"signl4://{token}", "X-S4-ExternalID", "X-S4-Status", "resolved"),
        "splunk": (f"splunk://route@{token}", "entity_id", "message_type", "RECOVERY"),
        "squadcast": (f"squadcast://{token}", "event_id", "status", "resolve"),
        "teampager": (f"teampager://{'A' * 26}/tpwh_{token}", "dedupKey", "status", "resolved"),
    }
    config = configured(**{name: url for name, (url, *_) in services.items()})
    server = serving(shell, config, rule(" ".join(services)))
    server.publish("in", [{"k": 1, "v": 1}, {"k": 1, "v": 0}])
    proxy.taken(2 * len(services))
    alert = server.events("alerts", 2)[0]["id"]
    for name, (_, key, state, resolved) in services.items():
        host = {"incidentio": "incident.io", "splunk": "victorops"}.get(name, name)
        bodies = [post.json for post in proxy.posts if host in post.headers["Host"]]
        assert [(body[key], body.get(state) == resolved) for body in bodies] == [
            (alert, False),
            (alert, True),
        ], name


@pytest.fixture
def alertmanager(shell, authority, receiver):
    """A real one, over TLS, which tells the receiver. Gives its URL and a way to list its alerts."""
    needs(program := shutil.which("prometheus-alertmanager"), "Alertmanager")
    route = {"receiver": "r", "group_by": ["..."], "group_wait": "0s", "group_interval": "100ms"}
    receivers = [{"name": "r", "webhook_configs": [{"url": receiver.url}]}]
    shell.write("am.yml", json.dumps({"route": route, "receivers": receivers}))
    certificate = authority.issue_cert("127.0.0.1")
    certificate.private_key_and_cert_chain_pem.write_to_path(shell.folder / "am.pem")
    tls = {"cert_file": "am.pem", "key_file": "am.pem"}
    shell.write("web.yml", json.dumps({"tls_server_config": tls}))
    address = f"127.0.0.1:{free_port()}"
    shell.spawn(
        program,
        "--config.file=am.yml",
        "--web.config.file=web.yml",
        "--storage.path=am",
        f"--web.listen-address={address}",
        "--cluster.listen-address=",
    )
    url = f"https://{address}/api/v2/alerts"
    context = ssl.create_default_context(cafile=shell.folder / "ca.pem")

    def active():
        with suppress(OSError), urllib.request.urlopen(url, context=context) as reply:
            return [alert["labels"] for alert in json.load(reply)]

    wait_until(lambda: active() is not None)
    return url, active


def test_alertmanager_fires_and_resolves(shell, receiver, alertmanager):
    text = rule().replace('by="k"', 'by="k `1 odd` severity"')
    server = serving(shell, configured(ops=alertmanager[0]), text)
    for count, value in enumerate([1, 0], 1):
        server.publish("in", [{"k": NASTY, "1 odd": 5, "severity": "x", "v": value}])
        (alert,) = receiver.taken(count)[-1]["alerts"]
        assert alert["status"] == ("firing" if value else "resolved")
    assert alert["labels"] == {
        "run": server.run("document")["id"],
        "alertname": "hot",
        "document": "document",
        "severity": "warning",
        "k": NASTY,
        "key_1_odd": "5",
        "key_severity": "x",
    }


@pytest.mark.parametrize("wrong_days", [-30, 30])
def test_alertmanager_tells_keys_apart_even_if_our_clock_is_wrong(shell, alertmanager, wrong_days):
    url, active = alertmanager
    shell.write(
        "sitecustomize.py",
        f"import time\nreal = time.time\ntime.time = lambda: real() + {wrong_days} * 86400\n",
    )
    shell.env["PYTHONPATH"] = str(shell.folder)
    server = serving(shell, configured(ops=url))
    keys = ["", "k" * 1000 + "a", "k" * 1000 + "b", None]
    server.publish("in", [{"k": key, "v": 1} for key in keys])
    wait_until(lambda: len(active()) == 4)
    server.publish("in", [{"k": key, "v": 0} for key in keys[:3]])
    wait_until(lambda: len(active()) == 1)
    assert not {"k", "key_hash"} & active()[0].keys()
