"""Real message servers and a real database on loopback, which a test can kill and start again."""

import asyncio
import json
import os
import shutil
import signal
import socket
import ssl
import subprocess
import sys
import tempfile
from contextlib import closing, suppress
from http.client import HTTPConnection
from pathlib import Path

from support.shell import needs, wait_until


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def certificates(folder):
    """Write ca.pem, and a .pem and a .key each for a server on loopback and for a client."""
    import trustme

    authority = trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca.pem")
    for name, host in ("server", "127.0.0.1"), ("client", "client.test"):
        issued = authority.issue_cert(host)
        issued.cert_chain_pems[0].write_to_path(folder / f"{name}.pem")
        issued.private_key_pem.write_to_path(folder / f"{name}.key")
    return folder


class _Daemon:
    """A real server that runs as a child process of the test."""

    scheme = program = ""
    env = {}
    user = "nobody" if os.geteuid() == 0 else None  # Neither PostgreSQL nor Mosquitto stays root.

    def __init__(self):
        needs(shutil.which(self.program), f"{self.program}; see scripts/install_servers.sh")
        self.folder, self.port = Path(tempfile.mkdtemp()), free_port()
        self.url = f"{self.scheme}://127.0.0.1:{self.port}"
        if self.user:
            shutil.chown(self.folder, self.user)
        self.start()

    def spawn(self, *command):
        quiet = dict.fromkeys(["stdout", "stderr"], subprocess.DEVNULL)
        command = [shutil.which(command[0]), *map(str, command[1:])]
        return subprocess.Popen(
            command,
            cwd=self.folder,
            env=os.environ | self.env,
            user=self.user,
            start_new_session=True,
            **quiet,
        )

    def start(self):
        self.process = self.spawn(self.program, *self.arguments())
        wait_until(self.is_up)

    def is_up(self):
        assert self.process.poll() is None
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def kill(self):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def restart(self):
        self.kill()
        self.start()

    def close(self):
        self.kill()
        shutil.rmtree(self.folder, ignore_errors=True)


class _MessageServer(_Daemon):
    """A message server that a test can publish to and read from, with or without TLS."""

    secure_scheme = ""

    def __init__(self, settings="", tls=None):
        """`settings` are lines of its configuration. With `tls`, a folder of `certificates`, it
        demands one of each client."""
        self.settings = settings
        self.tls = tls
        self.context = None
        self.options = {}
        if tls:
            self.scheme = self.secure_scheme
            self.context = ssl.create_default_context(cafile=tls / "ca.pem")
            self.context.load_cert_chain(tls / "client.pem", tls / "client.key")
            self.options = {
                "ca_file": str(tls / "ca.pem"),
                "cert_file": str(tls / "client.pem"),
                "key_file": str(tls / "client.key"),
            }
        super().__init__()

    def configure(self, settings, tls_settings):
        if self.tls:
            for name in "ca.pem", "server.pem", "server.key":
                (self.folder / name).write_bytes((self.tls / name).read_bytes())
            settings += tls_settings
        (self.folder / "conf").write_text(f"{settings}{self.settings}\n")
        return "-c", "conf"


class Mosquitto(_MessageServer):
    """An MQTT server."""

    scheme, program = "mqtt", "mosquitto"
    secure_scheme = "mqtts"

    def arguments(self):
        settings = f"listener {self.port} 127.0.0.1\nallow_anonymous true\npersistence true\nmax_queued_messages 0\n"
        tls = "cafile ca.pem\ncertfile server.pem\nkeyfile server.key\nrequire_certificate true\n"
        return self.configure(settings, tls)

    def kill(self):
        """Mosquitto keeps its queues in memory, so it is told to save them first."""
        saved = self.folder / "mosquitto.db"
        saved.unlink(missing_ok=True)
        if self.process.poll() is None:
            self.process.send_signal(signal.SIGUSR1)
            wait_until(saved.exists)
        super().kill()

    def _client(self, name="", **options):
        from paho.mqtt import client as paho

        client = paho.Client(
            paho.CallbackAPIVersion.VERSION2, name, clean_session=not name, **options
        )
        client.max_inflight_messages_set(1000)
        if self.context:
            client.tls_set_context(self.context)
        client.connect("127.0.0.1", self.port)
        return client

    def prepare(self, topic):
        """Have the server keep a topic's messages for `received`."""
        client, done, self._got = self._client("reader"), [], []
        client.on_subscribe = lambda *_: done.append(True)
        client.subscribe(topic, 1)
        wait_until(lambda: client.loop(0.05) is None or done)
        client.disconnect()

    def send(self, topic, payloads, retain=False, qos=1):
        (client := self._client()).loop_start()
        for sent in [client.publish(topic, payload, qos, retain) for payload in payloads]:
            sent.wait_for_publish(30)
        client.disconnect()
        client.loop_stop()

    def received(self, topic):
        client, idle = self._client("reader"), 0
        client.on_message = lambda client, data, message: self._got.append(message.payload)
        while idle < 5:
            count = len(self._got)
            client.loop(0.02)
            idle = idle + 1 if len(self._got) == count else 0
        client.disconnect()
        return self._got


class Nats(_MessageServer):
    """A NATS server with JetStream."""

    scheme, program = "nats", "nats-server"
    secure_scheme = "tls"

    def arguments(self):
        tls = 'tls {ca_file: "ca.pem", cert_file: "server.pem", key_file: "server.key", verify: true}\n'
        configured = self.configure("max_pending: 64MB\n", tls)
        return *configured, "-js", "-a", "127.0.0.1", "-p", self.port, "-sd", self.folder

    def with_jetstream(self, act):
        import nats

        async def go():
            async with await nats.connect(self.url, tls=self.context) as client:
                return await act(client.jetstream(timeout=30))

        return asyncio.run(go())

    def await_requests(self, subject, count):
        """Return once clients have made that many more requests to a subject."""
        import nats

        async def listen():
            async with await nats.connect(self.url) as client:
                requests = await client.subscribe(subject)
                for _ in range(count):
                    await requests.next_msg(30)

        asyncio.run(listen())

    def prepare(self, topic, **config):
        self.with_jetstream(
            lambda jet: jet.add_stream(name=topic.partition(".")[0], subjects=[topic], **config)
        )

    def send(self, topic, payloads):
        async def send(jet):
            for first in range(0, len(payloads), 1000):
                await asyncio.gather(
                    *(jet.publish(topic, payload) for payload in payloads[first : first + 1000])
                )

        self.with_jetstream(send)

    def received(self, topic):
        async def read(jet):
            count, reader = (
                (await jet.stream_info(topic)).state.messages,
                await jet.subscribe(topic, ordered_consumer=True),
            )
            return [(await reader.next_msg(30)).data for _ in range(count)]

        return self.with_jetstream(read)


class Kafka:
    """librdkafka's mock cluster. It keeps nothing on disk, so a restart is a spell of being frozen."""

    def __init__(self, tls=None):
        """With `tls`, a folder of `certificates`, the cluster is reached through a TLS front."""
        script = Path(__file__).with_name("kafka_mock.py")
        pipes = dict.fromkeys(["stdin", "stdout"], subprocess.PIPE)
        command = [sys.executable, "-P", script, *([tls] if tls else [])]
        self.process = subprocess.Popen(command, text=True, **pipes)
        self.servers = f"127.0.0.1:{int(self.process.stdout.readline())}"
        self.url = f"kafka://{self.servers}"
        self.options = {}
        if tls:
            self.options = {
                "security.protocol": "ssl",
                "ssl.ca.location": str(tls / "ca.pem"),
                "ssl.certificate.location": str(tls / "client.pem"),
                "ssl.key.location": str(tls / "client.key"),
            }
        self.config = {"bootstrap.servers": self.servers, "log_level": 0, **self.options}

    def mock(self, function, *arguments):
        """Call `rd_kafka_mock_FUNCTION` of librdkafka's rdkafka_mock.h on the cluster."""
        print(json.dumps([function, *arguments]), file=self.process.stdin, flush=True)
        assert self.process.stdout.readline() == "done\n"

    def kill(self):
        self.process.send_signal(signal.SIGSTOP)

    def start(self):
        self.process.send_signal(signal.SIGCONT)

    def close(self):
        with self.process:
            self.process.kill()

    def prepare(self, topic, partitions=4):
        self.mock("topic_create", topic, partitions, 1)

    def send(self, topic, payloads, partition=None, in_transaction=False):
        import confluent_kafka

        config = self.config | {"compression.type": "zstd"}
        if in_transaction:
            config["transactional.id"] = "writer"
        producer = confluent_kafka.Producer(config)
        producer.list_topics(topic, 10)
        if in_transaction:
            producer.init_transactions(30)
            producer.begin_transaction()
        for number, payload in enumerate(payloads):
            chosen = number % 4 if partition is None else partition
            producer.produce(topic, payload, partition=chosen)
            if number % 50_000 == 0:
                producer.flush(30)
        assert producer.flush(30) == 0
        if in_transaction:
            producer.commit_transaction(30)

    def committed(self, topic):
        """The offset that the group `reader` has been told for the first partition."""
        import confluent_kafka as kafka

        with closing(kafka.Consumer(self.config | {"group.id": "reader"})) as reader:
            return reader.committed([kafka.TopicPartition(topic, 0)], 10)[0].offset

    def messages(self, topic):
        import confluent_kafka as kafka

        with closing(kafka.Consumer(self.config | {"group.id": "reader"})) as reader:
            numbers = reader.list_topics(topic, 10).topics[topic].partitions
            partitions = [kafka.TopicPartition(topic, number, 0) for number in numbers]
            count = sum(reader.get_watermark_offsets(partition, 10)[1] for partition in partitions)
            reader.assign(partitions)
            return reader.consume(count, 30) if count else []

    def received(self, topic):
        return [message.value() for message in self.messages(topic)]


class Postgres(_Daemon):
    """A PostgreSQL server."""

    scheme, program = "postgresql", "postgres"

    def arguments(self):
        if not (self.folder / "data").exists():
            assert (
                self.spawn(
                    "initdb", "-A", "trust", "-U", "me", "-E", "UTF8", "--no-sync", "data"
                ).wait()
                == 0
            )
        self.url = f"postgresql://me:a-password@127.0.0.1:{self.port}/postgres"
        return "-D", "data", "-h", "127.0.0.1", "-p", self.port, "-k", ""

    def is_up(self):
        import asyncpg

        with suppress(OSError, asyncpg.CannotConnectNowError):
            return bool(self.query("SELECT 1"))

    def kill(self):
        """Its children leave its group, and end at once on this signal, with no checkpoint."""
        self.process.send_signal(signal.SIGQUIT)
        self.process.wait()

    def query(self, sql):
        import asyncpg

        async def ask():
            connection = await asyncpg.connect(self.url)
            try:
                return [tuple(row) for row in await connection.fetch(sql)]
            except asyncpg.UndefinedTableError:
                return []
            finally:
                await connection.close()

        return asyncio.run(ask())


class Minio(_Daemon):
    """An S3-compatible object store."""

    scheme, program = "http", "minio"
    # Neither it nor the AWS library may look for anything beyond this machine.
    env = {
        "MINIO_UPDATE": "off",
        "MINIO_CALLHOME_ENABLE": "off",
        "MINIO_BROWSER": "off",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_DEFAULT_REGION": "us-east-1",
        **dict.fromkeys(["MINIO_ROOT_USER", "AWS_ACCESS_KEY_ID"], "headrace"),
        **dict.fromkeys(["MINIO_ROOT_PASSWORD", "AWS_SECRET_ACCESS_KEY"], "a-password"),
    }

    def arguments(self):
        (self.folder / "data/events").mkdir(parents=True, exist_ok=True)
        for made in ("data", "data/events") if self.user else ():
            shutil.chown(self.folder / made, self.user)
        self.bucket = (
            f"s3://events/ours?endpoint_override=127.0.0.1:{self.port}&scheme=http&region=us-east-1"
        )
        return "server", "data", "--address", f"127.0.0.1:{self.port}", "--certs-dir", "certs"

    def is_up(self):
        with suppress(OSError), closing(HTTPConnection("127.0.0.1", self.port)) as connection:
            connection.request("GET", "/minio/health/cluster")
            return connection.getresponse().status == 200

    def segments(self):
        return [*self.folder.glob("data/events/ours/*/*/*.parquet")]
