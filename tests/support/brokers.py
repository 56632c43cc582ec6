"""Real message servers and a real database on loopback, which a test can kill and start again."""

import asyncio
import os
import shutil
import signal
import socket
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


class _Daemon:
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


class Mosquitto(_Daemon):
    scheme, program = "mqtt", "mosquitto"

    def arguments(self):
        settings = f"listener {self.port} 127.0.0.1\nallow_anonymous true\npersistence true\nmax_queued_messages 0\n"
        (self.folder / "conf").write_text(settings)
        return "-c", "conf"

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
        client.connect("127.0.0.1", self.port)
        return client

    def prepare(self, topic):
        """Have the server keep a topic's messages for `received`."""
        client, done, self._got = self._client("reader"), [], []
        client.on_subscribe = lambda *_: done.append(True)
        client.subscribe(topic, 1)
        wait_until(lambda: client.loop(0.05) is None or done)
        client.disconnect()

    def send(self, topic, payloads, retain=False):
        (client := self._client()).loop_start()
        for sent in [client.publish(topic, payload, 1, retain) for payload in payloads]:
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


class Nats(_Daemon):
    scheme, program = "nats", "nats-server"

    def arguments(self):
        return "-js", "-a", "127.0.0.1", "-p", self.port, "-sd", self.folder

    def with_jetstream(self, act):
        import nats

        async def go():
            async with await nats.connect(self.url) as client:
                return await act(client.jetstream(timeout=30))

        return asyncio.run(go())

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

    _SERVE = """import sys, confluent_kafka
host = confluent_kafka.Producer({"test.mock.num.brokers": 1, "log_level": 0})
print(*(broker.port for broker in host.list_topics(timeout=10).brokers.values()), flush=True)
sys.stdin.read()"""

    def __init__(self):
        self.process = subprocess.Popen(
            [sys.executable, "-c", self._SERVE], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        self.servers = f"127.0.0.1:{int(self.process.stdout.readline())}"
        self.url = f"kafka://{self.servers}"

    def kill(self):
        self.process.send_signal(signal.SIGSTOP)

    def start(self):
        self.process.send_signal(signal.SIGCONT)

    def close(self):
        with self.process:
            self.process.kill()

    def prepare(self, topic):
        import confluent_kafka

        self._producer = confluent_kafka.Producer(
            {"bootstrap.servers": self.servers, "compression.type": "zstd", "log_level": 0}
        )
        self._producer.list_topics(topic, 10)

    def send(self, topic, payloads):
        for number, payload in enumerate(payloads):
            self._producer.produce(topic, payload, partition=number % 4)
            if number % 50_000 == 0:
                self._producer.flush(30)
        assert self._producer.flush(30) == 0

    def received(self, topic):
        import confluent_kafka as kafka

        reader = kafka.Consumer({"bootstrap.servers": self.servers, "group.id": "reader"})
        partitions = [kafka.TopicPartition(topic, number, 0) for number in range(4)]
        count = sum(reader.get_watermark_offsets(partition, 10)[1] for partition in partitions)
        reader.assign(partitions)
        found = [message.value() for message in reader.consume(count, 30)] if count else []
        reader.close()
        return found


class Postgres(_Daemon):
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
