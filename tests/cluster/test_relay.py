"""A standby passes requests on as they are, and logs no credential."""

import gzip
import socket
from urllib.parse import urlsplit

from support.nodes import answers
from support.server import TOKEN, Server
from support.shell import wait_until


def test_a_standby_answers_as_the_leader_does_and_logs_no_credential(shell, postgres):
    Server(shell, "leader").start("--store", postgres.url)
    standby = Server(shell, "standby").start("--store", postgres.url)
    wait_until(lambda: answers(standby))

    assert standby("HEAD", "/healthz", token=None).status == 200
    assert standby("HEAD", "/v1/events").status == 200
    assert standby("PATCH", "/v1/runs").status == 405
    headers = {"Content_Type": "text/plain", "Content_Encoding": "x-gzip", "ce_specversion": "1.0"}
    standby.ok("POST", "/v1/streams/s/events", gzip.compress(b"word"), ce_site="%C3%A5", **headers)
    assert standby.events("s") == [
        {"data": "word", "ce_site": "å", "ce_datacontenttype": "text/plain"}
    ]

    with socket.create_connection(("127.0.0.1", standby.port)) as connection:
        connection.sendall(b"GET / HTTP/1.1\r\nAuthorization: Bearer %b\r\r\n\r\n" % TOKEN.encode())
        assert b" 400 " in connection.recv(100)
    postgres.kill()
    wait_until(lambda: "cannot use the PostgreSQL store" in standby.log.read_text())
    assert "malformed request" in standby.log.read_text()
    for log in shell.folder.glob("*.log"):
        assert TOKEN not in log.read_text()
        assert urlsplit(postgres.url).password not in log.read_text()
