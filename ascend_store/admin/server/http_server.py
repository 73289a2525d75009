"""Serves /metrics, /healthz and /readyz over HTTP."""

import asyncio
import logging
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterable, Set
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from typing import Any, NamedTuple

from prometheus_client import CONTENT_TYPE_LATEST, Metric, generate_latest

from ascend_store.admin.messages import HandlerCall, RpcError
from ascend_store.admin.node_client import NodeClient
from ascend_store.admin.server.metrics import families
from ascend_store.compat import timeout
from ascend_store.core.errors import SettingsError
from ascend_store.settings import Settings
from ascend_store.v1 import admin_pb2 as pb

logger = logging.getLogger(__name__)

_TIMEOUT_S = 5.0
_ACCEPT_PAUSE_S = 0.25

CountNearMisses = Callable[[Set[str]], int]
"""A function that takes namespace ids, and returns how many of those namespaces differ only
slightly from another one. Such a near miss usually means that an engine is misconfigured.
"""


class _Scrape(NamedTuple):
    """The data of one scrape, in the form of a Prometheus collector."""

    node: pb.NodeStatus
    num_near_misses: int

    def collect(self) -> Iterable[Metric]:
        return families(self.node, self.num_near_misses)


def serve(settings: Settings, node_client: NodeClient, count_near_misses: CountNearMisses) -> None:
    """Start the HTTP server in threads of its own. Call this from the event loop."""
    loop = asyncio.get_running_loop()

    class Handler(BaseHTTPRequestHandler):
        timeout = _TIMEOUT_S

        def do_GET(self) -> None:
            page = _page(self.path.partition("?")[0], node_client, count_near_misses)
            status, content_type, body = asyncio.run_coroutine_threadsafe(page, loop).result()
            self.send_response(status)
            self.send_header("Content-Type", content_type)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, format: str, *args: object) -> None:
            """Log nothing, because probes come every few seconds."""

    host, _, port = settings.metrics.rpartition(":")

    class Server(ThreadingTCPServer):
        address_family = socket.AF_INET6 if host.startswith("[") else socket.AF_INET
        allow_reuse_address = daemon_threads = True

        def get_request(self) -> tuple[socket.socket, Any]:
            try:
                return super().get_request()
            except OSError as error:  # Without a pause, a lack of descriptors makes it spin.
                logger.warning("cannot accept a scrape or a probe: %s", error.strerror)
                time.sleep(_ACCEPT_PAUSE_S)
                raise

        def handle_error(self, request: object, client_address: object) -> None:
            if not isinstance(sys.exc_info()[1], OSError):  # An OSError is a client's disconnect.
                logger.exception("a scrape failed")

    try:
        server = Server((host.strip("[]"), int(port)), Handler)
    except OSError as error:
        where = f"setting metrics: cannot listen on {settings.metrics}"
        raise SettingsError(f"{where}: {error.strerror}") from None
    threading.Thread(target=server.serve_forever, name="metrics", daemon=True).start()
    node_client.update_status(metrics_address=f"{host}:{server.server_address[1]}")


async def _page(
    path: str, node_client: NodeClient, count_near_misses: CountNearMisses
) -> tuple[HTTPStatus, str, bytes]:
    """Return the HTTP status, content type and body of the response for a URL path.

    A lower tier that is down does not fail /healthz or /readyz.
    """
    if path not in ("/metrics", "/healthz", "/readyz"):
        return HTTPStatus.NOT_FOUND, "text/plain", b"try /metrics, /healthz or /readyz\n"
    try:
        async with timeout(_TIMEOUT_S):
            answer = await node_client.call(HandlerCall(method="GetStatus"))
    except (TimeoutError, RpcError):
        return HTTPStatus.SERVICE_UNAVAILABLE, "text/plain", b"the node does not answer\n"
    (node,) = pb.GetStatusResponse.FromString(answer.response).nodes
    if path == "/metrics":
        count = count_near_misses({engine.namespace for engine in node.engines})
        return HTTPStatus.OK, CONTENT_TYPE_LATEST, generate_latest(_Scrape(node, count))
    if faults := "".join(f"{fault}\n" for each in node_client.faults.values() for fault in each):
        return HTTPStatus.SERVICE_UNAVAILABLE, "text/plain", faults.encode(errors="replace")
    if path == "/readyz" and node.draining:
        return HTTPStatus.SERVICE_UNAVAILABLE, "text/plain", b"draining\n"
    return HTTPStatus.OK, "text/plain", b"ok\n"
