"""The message servers over TLS, why a connection fails, and that no credential is told."""

import json
from contextlib import closing

import pytest

from headrace_dscl.errors import InvalidError
from headrace_services.connectors.kinds import Connector, ConnectorConfig
from support.brokers import Kafka, Mosquitto, Nats, certificates, free_port
from support.connected import ConnectedServer
from support.shell import wait_until

PASSWORD = "correct-horse"


@pytest.mark.parametrize("kind", [Mosquitto, Nats, Kafka])
def test_events_go_out_and_come_back_over_tls_with_a_client_certificate(shell, kind):
    with closing(kind(tls=certificates(shell.folder))) as far:
        far.prepare("t")
        server = ConnectedServer(shell, far=(far.url, far.options))
        server.declare("source", back=("far", "t"))
        wait_until(lambda: server.binding("back")["state"] == "ok")
        server.declare("sink", out=("far", "t"))
        server.publish("out", [{"n": n, "text": "x" * 100} for n in range(1000)])

        assert sorted(server.numbers("back", 1000)) == list(range(1000))


def without(file, far):
    return far.url, {name: path for name, path in far.options.items() if file not in path}


def test_a_failing_connector_gives_its_cause_and_no_credential(shell):
    tls = certificates(shell.folder)
    with (
        closing(Kafka(tls=tls)) as kafka_tls,
        closing(Nats(tls=tls)) as nats_tls,
        closing(Mosquitto(tls=tls)) as mqtt_tls,
        closing(Kafka()) as kafka,
        closing(Nats("authorization {user: me, password: other}")) as nats,
        closing(Mosquitto("allow_anonymous false")) as mosquitto,
    ):
        sasl = {"sasl.mechanism": "PLAIN", "sasl.username": "me", "sasl.password": PASSWORD}
        nowhere = f"127.0.0.1:{free_port()}"
        connectors = {
            "closed": (f"kafka://{nowhere}", "Connection refused"),
            "kafka_protocol": (kafka_tls.url, "security.protocol"),
            "kafka_trust": (without("ca.pem", kafka_tls), "certificate verify failed"),
            "nats_trust": (without("ca.pem", nats_tls), "certificate verify failed"),
            "mqtt_trust": (without("ca.pem", mqtt_tls), "certificate verify failed"),
            "kafka_client": (without("client.", kafka_tls), "cert"),
            "nats_client": (without("client.", nats_tls), "cert"),
            "mqtt_client": (without("client.", mqtt_tls), "cert"),
            "sasl": ((kafka.url, sasl | {"security.protocol": "sasl_plaintext"}), "SASL"),
            # librdkafka's debug log repeats the client id.
            "debug": (
                (f"kafka://{nowhere}", sasl | {"debug": "all", "client.id": PASSWORD}),
                "ref",
            ),
            "nats": (nats.url.replace("//", f"//me:{PASSWORD}@"), "Authorization Violation"),
            "gone": (f"nats://me:{PASSWORD}@{nowhere},{nowhere}", "Connect"),
            "plain": (nats.url.replace("nats://", f"tls://me:{PASSWORD}@"), "secure connection"),
            "mqtt": (mosquitto.url.replace("//", f"//me:{PASSWORD}@"), "Not authorized"),
        }
        server = ConnectedServer(shell, **{name: given for name, (given, _) in connectors.items()})
        server.declare("source", **{name: name for name in connectors})
        server.declare("sink", out="closed")
        for name, (_, cause) in connectors.items():
            wait_until(lambda: cause in server.reason(name))  # noqa: B023
        assert "Connection refused" in server.reason("out")
        log = server.log.read_text()
        assert "[secret]" in log
        assert PASSWORD not in log + json.dumps(server.ok("GET", "/v1/streams"))


@pytest.mark.parametrize(
    "url",
    [
        "mqtt://me:horse/staple@127.0.0.1",
        "mqtt://me:1234#horse@127.0.0.1",
        "nats://127.0.0.1,nats://me:horse?staple@127.0.0.1",
        "postgresql://me:horse/staple@127.0.0.1/db",
        "kafka://me:horse@127.0.0.1",
    ],
)
def test_a_url_whose_password_would_be_taken_for_a_host_or_port_is_refused(tmp_path, url):
    with pytest.raises(InvalidError) as refusal:
        Connector(ConnectorConfig(url), tmp_path)
    assert "horse" not in repr(refusal.value)


def test_each_credential_is_known_and_paths_start_from_the_configuration(tmp_path):
    options = {
        "nkeys_seed_str": "seed",
        "ssl.key.pem": "a-key",
        "ca_file": "ca.pem",
        "name": "open",
    }
    url = "nats://me:fir,st@127.0.0.1:1,127.0.0.1:2,tls://token@127.0.0.1:3"
    connector = Connector(ConnectorConfig(url, options), tmp_path)
    assert connector.secrets.values == {"seed", "a-key", "fir,st", "token"}
    assert connector.options["ca_file"] == str(tmp_path / "ca.pem")
