"""An engine's HTTP server, on loopback."""

import json
import random
import socket
import urllib.request
from contextlib import suppress

from prometheus_client.parser import text_string_to_metric_families

from tests.support.nodes import eventually


def spare_port():
    """Return a free port below the ephemeral range, since an engine takes seconds to bind it."""
    while True:
        port = random.SystemRandom().randrange(21_000, 32_000)
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


class Http:
    def __init__(self, port, log):
        log.touch()
        self.port, self.log = port, log.read_text

    def wait_for(self, is_up, is_alive):
        def check():
            assert is_alive(), self.log()[-8000:]
            with suppress(OSError):
                return is_up()

        eventually(check, timeout_s=400)

    def fetch(self, path, data=None, headers=None):
        url = f"http://127.0.0.1:{self.port}{path}"
        headers = {"Content-Type": "application/json", **(headers or {})}
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(urllib.request.Request(url, data, headers), timeout=240) as reply:
            return reply.read().decode()

    def post(self, path, body, headers=None):
        return json.loads(self.fetch(path, json.dumps(body).encode(), headers))

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.fetch("/metrics"))
        samples = (sample for family in families for sample in family.samples)
        return sum(
            s.value for s in samples if s.name == name and labels.items() <= s.labels.items()
        )
