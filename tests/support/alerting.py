"""What the tests of alerts and channels share."""

import socket

from support.server import Server
from support.world import document

NASTY = 'x"\r\nBcc: evil@example.org\r\n<!channel> <b>@everyone</b> [a](http://e) =?utf-8?b?aGk=?='


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def rule(to="ops", more=""):
    alert = f'<alert name="hot" when="v > 0" by="k" message="{{k}} is at {{v}}" to="{to}"/>'
    return document(f'<pipeline from="in">{alert}</pipeline>', more=more)


def serving(shell, config, text=None):
    shell.write("headrace.toml", config)
    server = Server(shell).start()
    server.submit(text or rule())
    return server


def channel(server, name="ops"):
    return next(c for c in server.ok("GET", "/v1/channels")["channels"] if c["name"] == name)
