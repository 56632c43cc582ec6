"""Runs librdkafka's mock cluster, and prints its port: `kafka_mock.py [CERTIFICATES]`.

Each line of input is a JSON array: the end of a name in rdkafka_mock.h, and the arguments after the
cluster. The mock has no TLS, so with a folder of certificates it advertises a front that has.
"""

import asyncio
import ctypes
import json
import ssl
import sys
from contextlib import suppress
from pathlib import Path

import confluent_kafka  # noqa: F401  # It loads the library.
import psutil

BROKER_ID = 1


def argument(value):
    if isinstance(value, str):
        return value.encode()
    if isinstance(value, list):
        return (ctypes.c_int * len(value))(*value)
    return ctypes.c_int64(value)


async def relay(reader, writer):
    with suppress(OSError):
        while data := await reader.read(2**16):
            writer.write(data)
            await writer.drain()
    writer.close()


async def start_front(folder, port):
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=folder / "ca.pem")
    context.load_cert_chain(folder / "server.pem", folder / "server.key")
    context.verify_mode = ssl.CERT_REQUIRED

    async def serve(reader, writer):
        inner_reader, inner_writer = await asyncio.open_connection("127.0.0.1", port)
        await asyncio.gather(relay(reader, inner_writer), relay(inner_reader, writer))

    return await asyncio.start_server(serve, "127.0.0.1", 0, ssl=context)


async def main():
    maps = psutil.Process().memory_maps()
    library = ctypes.CDLL(next(found.path for found in maps if "librdkafka" in found.path))
    for name in "conf_new", "new", "mock_cluster_new":
        getattr(library, f"rd_kafka_{name}").restype = ctypes.c_void_p
    library.rd_kafka_mock_cluster_bootstraps.restype = ctypes.c_char_p
    config = ctypes.c_void_p(library.rd_kafka_conf_new())
    library.rd_kafka_conf_set(config, b"log_level", b"0", None, 0)
    host = ctypes.c_void_p(library.rd_kafka_new(0, config, None, 0))
    cluster = ctypes.c_void_p(library.rd_kafka_mock_cluster_new(host, 1))

    def call(function, *arguments):
        getattr(library, f"rd_kafka_mock_{function}")(cluster, *map(argument, arguments))

    call("set_controller_id", BROKER_ID)
    port = int(library.rd_kafka_mock_cluster_bootstraps(cluster).rpartition(b":")[2])
    if sys.argv[1:]:
        front = await start_front(Path(sys.argv[1]), port)
        port = front.sockets[0].getsockname()[1]
        call("broker_set_host_port", BROKER_ID, "127.0.0.1", port)
    print(port, flush=True)
    while line := await asyncio.to_thread(sys.stdin.readline):
        call(*json.loads(line))
        print("done", flush=True)


asyncio.run(main())
