"""A prefill server and a decode server, with the minimum of a router in front of them."""

import json
import secrets
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple
from urllib.error import HTTPError

from tests.support.sglang.server import Server

DECODE = "--disaggregation-decode-retraction-backup cpu_tensor"  # the other takes a GPU
_threads = ThreadPoolExecutor(16)


def options(mode, bootstrap_port, backend="ascend_store"):
    return [
        *("--disaggregation-mode", mode, "--disaggregation-transfer-backend", backend),
        *("--disaggregation-bootstrap-port", bootstrap_port),
        *(DECODE.split() if mode == "decode" else ()),
    ]


def new_room():
    return 1 + secrets.randbits(62)


class Pair(NamedTuple):
    prefill: Server
    decode: Server
    port: int

    def ask(self, server, prompt, room, max_tokens=8):
        """Return a future of the answer, or of the error's text. The room is the request's id."""

        def generate():
            meeting = {"bootstrap_host": "127.0.0.1", "bootstrap_port": self.port}
            try:
                answer = server.generate(
                    prompt, max_tokens, **meeting, bootstrap_room=room, rid=str(room)
                )
            except HTTPError as error:
                return json.dumps(json.load(error))
            end = answer["meta_info"]["finish_reason"]
            return end["message"] if end["type"] == "abort" else answer

        return _threads.submit(generate)

    def start(self, prompt, max_tokens=8):
        room = new_room()
        return [self.ask(server, prompt, room, max_tokens) for server in self[:2]]

    def generate(self, prompt, max_tokens=8):
        answers = [each.result() for each in self.start(prompt, max_tokens)]
        assert all(isinstance(answer, dict) for answer in answers), answers
        return answers[1]
