"""Pipelined commands on redis-py's connections.

redis-py connects, authenticates and encrypts. The replies are read here, since its parsers would
build each value as `bytes`, which costs more than the transfer.
"""

import random
from binascii import crc_hqx
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from io import BufferedReader
from typing import Any, NamedTuple

import redis

from ascend_store.backend import Backend, Item, Result
from ascend_store.core.errors import StoreError
from ascend_store_redis.url import Address, Url, join_address

_SLOTS = 16384
_MAX_REDIRECTS = 5
_GET_BYTES = 4 << 20
"""Asked for at a time. Redis copies all replies before it sends any, so more is slower."""
_SEND_BYTES = 4 << 20
"""At a time. A socket's timeout is for the whole of a `sendall`, however steadily that moves."""

_NIL = b"$-1\r\n"
_REPLIES = {
    b"TOUCH": {b":1\r\n": Result.OK, b":0\r\n": Result.MISSING},
    b"EXISTS": {b":1\r\n": Result.OK, b":0\r\n": Result.MISSING},
    b"SET": {b"+OK\r\n": Result.OK, _NIL: Result.OK},
    b"GET": {_NIL: Result.MISSING},
    b"UNLINK": {b":1\r\n": Result.OK, b":0\r\n": Result.OK},
}
_REFUSALS = (b"-OOM", b"-NOREPLICAS", b"-MISCONF", b"-READONLY")
"""Of a server that takes no writes, and still serves reads."""


class Request(NamedTuple):
    key: bytes
    value: memoryview | None = None
    is_asking: bool = False
    """Its slot is on its way to the node that it is sent to."""


class Redirect(NamedTuple):
    address: Address
    is_ask: bool


class Refusal(NamedTuple):
    words: str


class RedisBackend(Backend):
    max_keys = 4096
    writes_late = False

    def __init__(self, url: Url, timeout_s: float) -> None:
        self._url = url
        self._timeout_s = timeout_s
        self._pools: dict[Address, Any] = {}
        self._owners: list[Address] | None = None
        """In a cluster, the node for each slot."""
        if url.is_cluster:
            # A silent host uses up the deadline, so the next try must not start with it again.
            self._learn_slots(random.sample(url.addresses, len(url.addresses)))
        else:
            with self._connection(url.addresses[0]):
                pass

    def close(self) -> None:
        for pool in self._pools.values():
            pool.disconnect()

    def _exists(self, keys: list[str]) -> list[Result]:
        """EXISTS would not count as a use."""
        return self._run(b"TOUCH", [Request(key.encode()) for key in keys])

    def _peek(self, keys: list[str]) -> list[Result]:
        """A login that may not use EXISTS is no reason to take the store for down."""
        results = self._run(b"EXISTS", [Request(key.encode()) for key in keys])
        return self._exists(keys) if Result.FAILED in results else results

    def _put(self, items: list[Item]) -> list[Result]:
        return self._run(b"SET", [Request(item.key.encode(), item.view()) for item in items])

    def _get_into(self, items: list[Item]) -> list[Result]:
        results: list[Result] = []
        step = max(1, _GET_BYTES // max(item.size_bytes for item in items))
        for start in range(0, len(items), step):
            batch = items[start : start + step]
            results += self._run(b"GET", [Request(i.key.encode(), i.view()) for i in batch])
        return results

    def _remove(self, keys: list[str]) -> list[Result]:
        return self._run(b"UNLINK", [Request(key.encode()) for key in keys])

    def _run(self, command: bytes, requests: list[Request]) -> list[Result]:
        results = [Result.FAILED] * len(requests)
        places: dict[Address, list[int]] = defaultdict(list)
        owners, only = self._owners, self._url.addresses[0]
        for i, request in enumerate(requests):
            places[owners[crc_hqx(request.key, 0) % _SLOTS] if owners else only].append(i)
        for _ in range(_MAX_REDIRECTS):
            batches = {node: [requests[i] for i in place] for node, place in places.items()}
            order = [i for place in places.values() for i in place]
            places, moved_to, refusal = defaultdict(list), None, ""
            for i, reply in zip(order, self._exchange(command, batches), strict=True):
                if isinstance(reply, Result):
                    results[i] = reply
                    continue
                if isinstance(reply, Refusal):
                    results[i] = Result.FULL if command == b"SET" else Result.FAILED
                    self.refusal = refusal = reply.words
                    continue
                places[reply.address].append(i)
                requests[i] = requests[i]._replace(is_asking=reply.is_ask)
                moved_to = moved_to if reply.is_ask else reply.address
            if refusal.startswith("READONLY"):  # after a failover, the name leads elsewhere
                for pool in list(self._pools.values()):
                    pool.disconnect(inuse_connections=False)
            if not places:
                break
            if moved_to:
                self._learn_slots([moved_to])
        return results

    def _exchange(
        self, command: bytes, batches: dict[Address, list[Request]]
    ) -> list[Result | Redirect | Refusal]:
        """Every node is asked before any is heard, so that they work at the same time."""
        replies: list[Result | Redirect | Refusal] = []
        with ExitStack() as stack:
            sockets = {}
            for node, batch in batches.items():
                sockets[node] = stack.enter_context(self._connection(node))._sock
                for piece in _pack(command, batch):
                    sockets[node].sendall(piece)
            for node, batch in batches.items():
                with _blaming(node), sockets[node].makefile("rb") as stream:
                    replies += [_read(stream, command, request, node) for request in batch]
        return replies

    def _learn_slots(self, nodes: Sequence[Address]) -> None:
        """From the first that answers. A slot with no owner goes to that one, which says why."""
        for node in nodes:
            try:
                with self._connection(node) as connection:
                    connection.send_command("CLUSTER", "SLOTS")
                    ranges = connection.read_response()
                break
            except StoreError:
                if node == nodes[-1]:
                    raise
        owners = [node] * _SLOTS
        for first, last, (host, port, *_), *_ in ranges:
            owner = (host.decode() if host else node[0], port)
            owners[first : last + 1] = [owner] * (last + 1 - first)
        self._owners = owners

    @contextmanager
    def _connection(self, node: Address) -> Iterator[Any]:
        pool = self._pools.get(node) or self._pools.setdefault(node, self._new_pool(node))
        with _blaming(node):
            connection = pool.get_connection()
            try:
                yield connection
            except BaseException:
                connection.disconnect()  # replies may still be on their way
                raise
            finally:
                pool.release(connection)

    def _new_pool(self, node: Address) -> Any:
        url, (host, port) = self._url, node
        options: dict[str, Any] = {"host": host, "port": port}
        if port == 0:
            options = {"connection_class": redis.UnixDomainSocketConnection, "path": host}
        elif url.tls_files is not None:
            options |= {"connection_class": redis.SSLConnection, **url.tls_files}
            options |= {"ssl_cert_reqs": "required", "ssl_check_hostname": True}
        return redis.ConnectionPool(
            db=url.db,
            username=url.username,
            password=url.password,
            protocol=2,  # in which a server sends nothing unasked
            socket_timeout=self._timeout_s,
            socket_connect_timeout=self._timeout_s,
            **options,
        )


@contextmanager
def _blaming(node: Address) -> Iterator[None]:
    try:
        yield
    except (redis.RedisError, OSError) as error:
        cause = str(error).partition(", with args")[0]  # which may be those of AUTH
        if isinstance(error, redis.AuthenticationError) or cause.startswith("NOAUTH"):
            cause = f"the user or password is wrong or missing: {cause}"
        raise StoreError(f"{join_address(node)}: {cause}") from None


def _pack(command: bytes, requests: list[Request]) -> Iterator[bytearray | memoryview]:
    text = bytearray()
    start = b"*%d\r\n$%d\r\n%b\r\n" % (4 if command == b"SET" else 2, len(command), command)
    for key, value, is_asking in requests:
        if is_asking:
            text += b"*1\r\n$6\r\nASKING\r\n"
        text += b"%b$%d\r\n%b\r\n" % (start, len(key), key)
        if command == b"SET" and value is not None:
            yield text + b"$%d\r\n" % len(value)
            yield from (value[at : at + _SEND_BYTES] for at in range(0, len(value), _SEND_BYTES))
            text = bytearray(b"\r\n$2\r\nNX\r\n")
    yield text


def _read(
    stream: BufferedReader, command: bytes, request: Request, node: Address
) -> Result | Redirect | Refusal:
    if request.is_asking and (line := stream.readline()) != b"+OK\r\n":
        raise _unexpected(line)
    line = stream.readline()
    if (result := _REPLIES[command].get(line)) is not None:
        return result
    if not line.endswith(b"\r\n"):
        raise _unexpected(line)
    if command == b"GET" and request.value is not None and line.startswith(b"$"):
        return _read_value(stream, int(line[1:]), request.value)
    word, _, rest = line.rstrip().partition(b" ")
    if word == b"-WRONGTYPE":
        return Result.WRONG_SIZE
    if word == b"-NOPERM" and command == b"EXISTS":
        return Result.FAILED
    if word in _REFUSALS and command in (b"SET", b"UNLINK"):
        return Refusal(str(_unexpected(line)))
    if word not in (b"-MOVED", b"-ASK"):
        raise _unexpected(line)
    host, _, port = rest.decode().split()[1].rpartition(":")
    return Redirect((host or node[0], int(port)), is_ask=word == b"-ASK")


def _read_value(stream: BufferedReader, size_bytes: int, into: memoryview) -> Result:
    """All but a few KiB at each end of a value go from the socket straight into the range."""
    fits = size_bytes == len(into)
    if fits:
        stream.readinto(into)
    else:
        for start in range(0, size_bytes, 1 << 20):
            stream.read(min(1 << 20, size_bytes - start))
    if stream.read(2) != b"\r\n":
        raise redis.ConnectionError("the server's reply was cut short")
    return Result.OK if fits else Result.WRONG_SIZE


def _unexpected(line: bytes) -> redis.RedisError:
    words = line[:200].decode(errors="replace").strip().removeprefix("-")
    return redis.ConnectionError(words or "the server closed the connection")
