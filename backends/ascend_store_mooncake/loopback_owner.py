"""The owner that `ascend-store backend up mooncake` starts, which only this host can reach.

Mooncake's own `mooncake_client` would serve its memory on every address.

usage: python -m ascend_store_mooncake.loopback_owner URL SIZE_BYTES HOST READY_PORT
"""

import os
import socket
import sys

from ascend_store_mooncake import library, owner, ports
from ascend_store_mooncake.config import read_config


def main(url: str, size_bytes: int, host: str, ready_port: int) -> None:
    """Contribute a segment of `size_bytes` to the Mooncake store at `url`, reachable only from this
    host. Start listening on `ready_port` once the segment is mounted, to signal readiness.
    """
    config = read_config(url, {})
    library.set_environment(config, os.environ, owner.TIMEOUT_S)
    with ports.watch() as new_listeners:
        store = owner.join(config)
        for listener in new_listeners():
            ports.confine_to_loopback(listener)
    with socket.socket() as ready:
        ready.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        ready.bind((host, ready_port))
        owner.lend(store, config, size_bytes, lambda _: ready.listen())


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), sys.argv[3], int(sys.argv[4]))
