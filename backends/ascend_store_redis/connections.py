"""Pipelined commands to one Redis server, or to the primaries of a cluster.

redis-py connects, authenticates and encrypts. This module parses the replies itself, because
redis-py's parsers would build each value as `bytes`, which costs more than the transfer.
"""

import random
from binascii import crc_hqx
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from io import BufferedReader
from typing import Any, NamedTuple

import redis

from ascend_store.core.errors import StoreError
from ascend_store_redis.url import Address, Url, join_address

_SLOTS = 16384
_MAX_REDIRECTS = 5
_SEND_BYTES = 4 << 20
"""The most bytes for one `sendall`, whose timeout covers the whole call even while data flows."""

_ASKING = b"*1\r\n$6\r\nASKING\r\n"
_COMMON_REPLIES = {b":1\r\n": 1, b":0\r\n": 0, b"+OK\r\n": b"OK", b"$-1\r\n": None}
_WRITE_REFUSALS = ("OOM", "NOREPLICAS", "MISCONF", "READONLY")
_COMMAND_ERRORS = (*_WRITE_REFUSALS, "MOVED", "ASK", "NOPERM", "WRONGTYPE", "ERR")
"""The errors that concern one command. Any other, such as `LOADING`, is an outage."""


class Command(NamedTuple):
    """One command in the wire format. The functions below build it."""

    key: bytes
    """The Redis key that routes the command. In a cluster, the command goes to the primary that
    owns this key's hash slot.
    """
    text: bytes
    value: memoryview | None = None
    """A value that is sent without a copy, after `text` and before `suffix`."""
    suffix: bytes = b""
    into: memoryview | None = None
    """The buffer into which a GET's value is received. If it is set, the command's reply is not the
    value, but whether the value had exactly the buffer's size.
    """


class ErrorReply(NamedTuple):
    """A server's error reply to one command."""

    address: Address
    message: str

    @property
    def code(self) -> str:
        return self.message.partition(" ")[0]

    @property
    def is_write_refusal(self) -> bool:
        """Whether the server currently refuses writes, although it still serves reads."""
        return self.code in _WRITE_REFUSALS

    def as_outage(self) -> StoreError:
        return StoreError(f"{join_address(self.address)}: {self.message}")


def command(*args: bytes) -> Command:
    """Build a command from its name and arguments. The first argument is taken as its key."""
    return Command(args[1], b"*%d\r\n%b" % (len(args), _bulk_strings(args)))


def key_commands(name: bytes, keys: Iterable[bytes]) -> list[Command]:
    """Build the command `name KEY` for each key."""
    start = b"*2\r\n" + _bulk_strings([name])
    return [Command(key, b"%b$%d\r\n%b\r\n" % (start, len(key), key)) for key in keys]


def get_command(key: bytes, into: memoryview) -> Command:
    return Command(key, b"*2\r\n$3\r\nGET\r\n$%d\r\n%b\r\n" % (len(key), key), into=into)


def get_range_command(key: bytes, first: int, last: int, into: memoryview) -> Command:
    """Build a GETRANGE of the bytes from `first` to `last`, both included."""
    return command(b"GETRANGE", key, b"%d" % first, b"%d" % last)._replace(into=into)


def set_commands(values: Mapping[bytes, memoryview], options: Sequence[bytes]) -> list[Command]:
    start, suffix = b"*%d\r\n$3\r\nSET\r\n" % (3 + len(options)), b"\r\n" + _bulk_strings(options)
    return [
        Command(key, b"%b$%d\r\n%b\r\n$%d\r\n" % (start, len(key), key, len(value)), value, suffix)
        for key, value in values.items()
    ]


def _bulk_strings(args: Sequence[bytes]) -> bytes:
    return b"".join([b"$%d\r\n%b\r\n" % (len(arg), arg) for arg in args])


class Connections:
    """Runs batches of commands, and raises `StoreError` for an outage. It is thread-safe.

    A reply is an int, bytes, None, a list of replies, or an `ErrorReply`.
    """

    def __init__(self, url: Url, timeout_s: float) -> None:
        self._url = url
        self._timeout_s = timeout_s
        self._pools: dict[Address, Any] = {}
        self._slot_owners: list[Address] | None = None
        """In a cluster, the primary for each slot."""
        self.primaries: dict[Address, float] = {url.addresses[0]: 1.0}
        """Maps each primary to the fraction of all keys that it holds."""
        if url.is_cluster:
            # An unresponsive host uses up the timeout, so a retry must not always start with it.
            self.learn_slots(random.sample(url.addresses, len(url.addresses)))
        else:
            with self._connection(url.addresses[0]):
                pass

    def close(self) -> None:
        for pool in list(self._pools.values()):
            pool.disconnect()

    def run(self, commands: Sequence[Command]) -> list[Any]:
        """Send each command to the primary of its key, and follow the cluster's redirects."""
        replies: list[Any] = [None] * len(commands)
        unsent: dict[Address, list[int]] = defaultdict(list)
        owners, default = self._slot_owners, self._url.addresses[0]
        for i, request in enumerate(commands):
            unsent[owners[crc_hqx(request.key, 0) % _SLOTS] if owners else default].append(i)
        asking: set[int] = set()
        for _ in range(_MAX_REDIRECTS):
            batches = {
                server: [(commands[i], i in asking) for i in indices]
                for server, indices in unsent.items()
            }
            order = [i for indices in unsent.values() for i in indices]
            unsent, asking, moved_to, is_read_only = defaultdict(list), set(), None, False
            for i, reply in zip(order, self._exchange(batches), strict=True):
                replies[i] = reply
                if not isinstance(reply, ErrorReply):
                    continue
                is_read_only |= reply.code == "READONLY"
                if reply.code in ("MOVED", "ASK"):
                    host, _, port = reply.message.split()[2].rpartition(":")
                    target = (host or reply.address[0], int(port))
                    unsent[target].append(i)
                    if reply.code == "ASK":
                        asking.add(i)
                    else:
                        moved_to = target
            if is_read_only:  # after a failover, the host name resolves to another server
                for pool in list(self._pools.values()):
                    pool.disconnect(inuse_connections=False)
            if not unsent:
                break
            if moved_to:
                self.learn_slots([moved_to])
        return replies

    def run_on(self, servers: Sequence[Address], keyless: Command) -> list[Any]:
        """Send a command that has no key, such as INFO, to each of these servers."""
        return self._exchange({server: [(keyless, False)] for server in servers})

    def learn_slots(self, servers: Sequence[Address]) -> None:
        """Learn which primary owns each hash slot of the cluster, by asking the first of these
        servers that replies.

        A slot that has no primary is assigned to the server that replied, so that a command for
        that slot gets Redis's own error about the missing primary.
        """
        for server in servers:
            try:
                with self._connection(server) as connection:
                    connection.send_command("CLUSTER", "SLOTS")
                    ranges = connection.read_response()
                break
            except StoreError:
                if server == servers[-1]:
                    raise
        owners = [server] * _SLOTS
        for first, last, (host, port, *_), *_ in ranges:
            owner = (host.decode() if host else server[0], port)
            owners[first : last + 1] = [owner] * (last + 1 - first)
        self._slot_owners = owners
        self.primaries = {owner: count / _SLOTS for owner, count in Counter(owners).items()}

    def _exchange(self, batches: Mapping[Address, list[tuple[Command, bool]]]) -> list[Any]:
        """Send each server its commands, and return all replies in the order of `batches`.

        All commands are sent before any reply is read, so that the servers work at the same time.
        Each command is paired with a flag that is true if the command is being resent after a
        cluster's `ASK` redirect.
        """
        replies: list[Any] = []
        with ExitStack() as stack:
            sockets = {}
            for server, batch in batches.items():
                sockets[server] = stack.enter_context(self._connection(server))._sock
                for piece in _pack(batch):
                    sockets[server].sendall(piece)
            for server, batch in batches.items():
                with _as_store_error(server), sockets[server].makefile("rb") as stream:
                    for request, is_asking in batch:
                        if is_asking and (line := stream.readline()) != b"+OK\r\n":
                            raise _unexpected(line)
                        replies.append(_read(stream, server, request.into))
        return replies

    @contextmanager
    def _connection(self, server: Address) -> Iterator[Any]:
        pool = self._pools.get(server) or self._pools.setdefault(server, self._new_pool(server))
        with _as_store_error(server):
            connection = pool.get_connection()
            try:
                yield connection
            except BaseException:
                connection.disconnect()  # unread replies may still arrive
                raise
            finally:
                pool.release(connection)

    def _new_pool(self, server: Address) -> Any:
        url, (host, port) = self._url, server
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
            protocol=2,  # RESP2 has no unsolicited push messages
            socket_timeout=self._timeout_s,
            socket_connect_timeout=self._timeout_s,
            **options,
        )


@contextmanager
def _as_store_error(server: Address) -> Iterator[None]:
    """Convert a connection error to a `StoreError` that names the server and no password."""
    try:
        yield
    except (redis.RedisError, OSError) as error:
        cause = str(error).partition(", with args")[0]  # the arguments may include the password
        if isinstance(error, redis.AuthenticationError) or cause.startswith("NOAUTH"):
            cause = f"the user or password is wrong or missing: {cause}"
        raise StoreError(f"{join_address(server)}: {cause}") from None


def _pack(batch: list[tuple[Command, bool]]) -> Iterator[bytearray | memoryview]:
    """Yield the buffers to write to a socket in order to send these commands. Each command is
    paired with a flag that says whether to send `ASKING` before it.

    The commands' text is joined into few buffers, but each value is yielded as views of its own
    memory, so that it is not copied.
    """
    pending = bytearray()
    for (_, text, value, suffix, _), is_asking in batch:
        if is_asking:
            pending += _ASKING
        pending += text
        if value is not None:
            yield pending
            yield from (value[at : at + _SEND_BYTES] for at in range(0, len(value), _SEND_BYTES))
            pending = bytearray(suffix)
    yield pending


def _read(stream: BufferedReader, server: Address, into: memoryview | None = None) -> Any:
    line = stream.readline()
    if line in _COMMON_REPLIES:
        return _COMMON_REPLIES[line]
    kind, rest = line[:1], line[1:-2]
    if not line.endswith(b"\r\n"):
        raise _unexpected(line)
    if kind == b"$":
        string = stream.read(int(rest)) if into is None else _read_value(stream, int(rest), into)
        if stream.read(2) != b"\r\n":
            raise redis.ConnectionError("the server's reply was cut short")
        return string
    if kind == b":":
        return int(rest)
    if kind == b"*":
        return [_read(stream, server) for _ in range(int(rest))]
    if kind == b"-" and (error := ErrorReply(server, _error_text(line))).code in _COMMAND_ERRORS:
        return error
    raise _unexpected(line)


def _read_value(stream: BufferedReader, size_bytes: int, into: memoryview) -> bool:
    """Read a value into `into` if the sizes match, or else discard it. Return whether they match.

    All but a few KiB at each end of the value are received directly into the buffer.
    """
    fits = size_bytes == len(into)
    if fits:
        stream.readinto(into)
    else:
        for start in range(0, size_bytes, 1 << 20):
            stream.read(min(1 << 20, size_bytes - start))
    return fits


def _error_text(line: bytes) -> str:
    return line[:400].decode(errors="replace").strip().removeprefix("-")


def _unexpected(line: bytes) -> redis.RedisError:
    return redis.ConnectionError(_error_text(line) or "the server closed the connection")
