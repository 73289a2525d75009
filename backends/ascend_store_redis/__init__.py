"""The backend for Redis and Valkey, on one server or on a cluster.

`RedisDriver` parses the URL (`url`) and creates the `RedisBackend` (`client`), which sends
pipelined commands through `connections`. The backend evicts its own pages to stay below the
server's memory limit (`budget`). For that it reads the servers' memory usage (`memory`), keeps an
LRU index of its values (`index`), and scans for pages that the index lacks (`sweep`).
"""

import secrets
import shutil
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import quote

from ascend_store.backend import Backend, Driver, Server, Servers, free_port
from ascend_store.core.errors import SettingsError
from ascend_store_redis.url import join_address, parse_url


class RedisDriver(Driver):
    """The driver for `redis://`, `rediss://` and `valkey://` URLs."""

    library = "redis"
    install = "pip install redis"

    def __init__(self, address: str, env: Mapping[str, str]) -> None:
        self._url = parse_url(address)
        self.label = self._url.label

    def connect(self, timeout_s: float) -> Backend:
        from ascend_store_redis.client import RedisBackend

        return RedisBackend(self._url, timeout_s)

    @classmethod
    def servers(cls, folder: Path, host: str, memory_bytes: int) -> Servers:
        program = shutil.which("valkey-server") or shutil.which("redis-server")
        if program is None:
            raise SettingsError(
                "neither valkey-server nor redis-server is on the PATH; install either one"
            )
        address = (host, free_port(host))
        command = [
            *(program, "--bind", host, "--port", str(address[1]), "--protected-mode", "no"),
            *("--maxmemory", str(memory_bytes), "--save", ""),
        ]
        server = Server(Path(program).name, command, address)
        return Servers(folder, f"redis://{join_address(address)}", [server])

    @classmethod
    def trial_servers(cls, folder: Path, memory_bytes: int) -> Servers:
        """Return a temporary server that requires a random password.

        Every account on the host can read command lines, so the password is passed only in files.
        """
        servers, password = super().trial_servers(folder, memory_bytes), secrets.token_hex(16)
        password_file = _write_private(folder / "password", password)
        config_file = _write_private(folder / "redis.conf", f"requirepass {password}")
        (server,) = servers.members
        server.command = [server.command[0], config_file, *server.command[1:]]
        servers.url += f"?password_file={quote(str(password_file))}"
        return servers


def _write_private(path: Path, line: str) -> Path:
    path.touch(mode=0o600)
    path.write_text(f"{line}\n")
    return path.absolute()
