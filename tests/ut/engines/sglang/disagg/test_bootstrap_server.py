"""Test the bootstrap port of a prefill server that has run out of file descriptors."""

import errno
import socket

from ascend_store.engines.sglang.disagg.bootstrap_server import RoomServer
from tests.support.nodes import eventually


def test_the_server_logs_running_out_of_descriptors_and_accepts_again_later(monkeypatch, caplog):
    def refuse(_):
        raise OSError(errno.EMFILE, "Too many open files")

    relay = RoomServer("127.0.0.1", 0, timeout_s=60, failure_ttl_s=60)
    try:
        monkeypatch.setattr(socket.socket, "accept", refuse)
        with socket.create_connection(("127.0.0.1", relay.port), timeout=60) as client:
            eventually(lambda: "cannot accept a client: Too many open files" in caplog.text)
            monkeypatch.undo()
            client.sendall(b"GET /health HTTP/1.1\r\n\r\n")
            assert client.recv(1) == b""
    finally:
        relay.close()
