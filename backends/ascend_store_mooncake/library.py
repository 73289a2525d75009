"""Imports the installed build of Mooncake, sets its environment, and connects to a store."""

import importlib
import ipaddress
import math
import os
import socket
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

from ascend_store.backend.addresses import is_ipv6, join_host_port, url_host
from ascend_store.core.errors import SettingsError, StoreError
from ascend_store_mooncake.config import ASCEND, PEER_TO_PEER, MooncakeConfig

INSTALL = (
    'pip install ".[mooncake-cpu]" in a clone; '
    'or ".[mooncake]" beside CUDA, or ".[mooncake-npu]" beside CANN'
)
METADATA_ONLY = "rpc_only"
"""The protocol of a client that talks only to the master, and opens no device."""
TUNING = {
    "MC_TCP_SLICE_SIZE": str(1 << 20),
    "MC_TCP_ENABLE_CONNECTION_POOL": "1",
    # With the default, transfers fail once about 2048 slices are queued for one owner.
    "MC_TCP_MAX_QUEUED_TRANSFERS_PER_PEER": "65535",
}
USE_IPV6 = "MC_USE_IPV6"
"""The library reaches its peers over IPv6 if this variable is set, and otherwise only over IPv4."""
_QUIET = {"MC_LOG_LEVEL": "ERROR", "MC_YLT_LOG_LEVEL": "critical"}
_CPU_BUILD = "uninstall it and run pip install mooncake-transfer-engine-non-cuda"
_REMEDIES = {
    "libcuda": f"this build needs CUDA; {_CPU_BUILD}",
    "libascend": f"this build needs CANN; source its set_env.sh, or {_CPU_BUILD}",
    "libibverbs": "install it (apt-get install libibverbs1, or dnf install libibverbs)",
    "libnuma": "install it (apt-get install libnuma1, or dnf install numactl-libs)",
    "libcurl": "install it (apt-get install libcurl4, or dnf install libcurl)",
}
_owns_stderr = ContextVar("owns_stderr", default=True)


def set_environment(config: MooncakeConfig, env: Mapping[str, str], timeout_s: float) -> None:
    """Set the library's timeouts, tuning and log levels. The user's own variables take priority.

    The library takes these only from the environment, and reads most of them once per process.
    """
    seconds, milliseconds = str(math.ceil(timeout_s)), str(math.ceil(timeout_s * 1000))
    defaults = {
        **TUNING,
        **_QUIET,
        "MC_RPC_TIMEOUT_MS": milliseconds,
        "MC_RPC_CONNECT_TIMEOUT_MS": milliseconds,
        "MC_HANDSHAKE_CONNECT_TIMEOUT": seconds,
        "MC_TCP_STATUS_TIMEOUT_SEC": seconds,
        "MC_TCP_PROGRESS_TIMEOUT_SEC": seconds,
        "MC_STORE_CLIENT_SETUP_RETRIES": "2",
    }
    if config.protocol == "tcp":
        defaults["MC_FORCE_TCP"] = "1"  # or the library uses any RDMA card that it finds
    user_settings = {
        name: value for name, value in env.items() if name.startswith(("MC_", "MOONCAKE_"))
    }
    os.environ.update(defaults | user_settings)


@contextmanager
def environment_in_engine(
    config: MooncakeConfig, env: Mapping[str, str], timeout_s: float, store_env: Mapping[str, str]
) -> Iterator[None]:
    """Set the environment variables for starting a Mooncake client inside an engine. Within this
    context, starting a client does not capture stderr, which belongs to the engine.

    The variables that choose the client's transport, including `store_env`, are restored on exit,
    because another connector in the engine may use the same library with another transport.
    """
    before = {name: os.environ.get(name) for name in ("MC_FORCE_TCP", *store_env)}
    token = _owns_stderr.set(False)
    set_environment(config, env, timeout_s)
    os.environ.update(store_env)
    try:
        yield
    finally:
        _owns_stderr.reset(token)
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def may_use_tcp(config: MooncakeConfig) -> bool:
    """Return whether the library might choose TCP. Only `ascend` never falls back to it."""
    return config.protocol != ASCEND or "MC_FORCE_TCP" in os.environ


def load(module: str) -> Any:
    """Import a module of Mooncake. Raise `SettingsError` with a remedy if that fails."""
    try:
        return importlib.import_module(f"mooncake.{module}")
    except ImportError as error:
        remedies = (remedy for name, remedy in _REMEDIES.items() if name in str(error))
        remedy = next(remedies, f"uninstall every build of it, then {INSTALL}")
        raise SettingsError(f"Mooncake cannot be imported: {error}: {remedy}") from None


def own_address(config: MooncakeConfig, timeout_s: float) -> str:
    """Return the name or address at which peers reach this host. An IPv6 address has no brackets.

    This first connects to Mooncake's master and raises `StoreError` quickly if that is down,
    because the library would take 4 s per attempt to find out.
    """
    for host, port in config.endpoints:
        try:
            routed = _source_address(host, port, timeout_s / len(config.endpoints))
            break
        except OSError as error:
            cause = error.strerror or str(error)
    else:
        raise StoreError(f"cannot reach Mooncake at {config.master_server_address}: {cause}")
    name = config.local_hostname
    is_local = name == "::1" or name.startswith(("127.", "localhost"))
    if is_local and not ipaddress.ip_address(routed).is_loopback:
        raise SettingsError(
            f"other hosts cannot reach local_hostname {name}; leave it out to use {routed}"
        )
    return name or routed


def _source_address(host: str, port: int, timeout_s: float) -> str:
    """Connect to a server, and return the local address that the connection uses.

    IPv4 is tried first, because on a cluster with both IPv4 and IPv6, the Mooncake processes that
    contribute memory use IPv4 by default.
    """
    *earlier, last = sorted(_resolve(host), key=is_ipv6)
    for address in earlier:
        with suppress(OSError), socket.create_connection((address, port), timeout_s) as probe:
            return str(probe.getsockname()[0])
    with socket.create_connection((last, port), timeout_s) as probe:
        return str(probe.getsockname()[0])


def _resolve(host: str) -> list[str]:
    answers = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return [str(address[0]) for *_, address in answers]


def _select_ip_version(host: str) -> None:
    """Switch the library to IPv6 if this host's name or address cannot be reached over IPv4."""
    with suppress(socket.gaierror):  # a name that only the other hosts can resolve
        if all(map(is_ipv6, _resolve(host))):
            os.environ.setdefault(USE_IPV6, "1")


def open_engine(config: MooncakeConfig, host: str) -> Any:
    """Start a transfer engine, Mooncake's component that moves bytes between hosts."""
    _select_ip_version(host)
    with _capture_start_errors(config):
        engine = load("engine").TransferEngine()
        if engine.initialize(url_host(host), config.metadata_server, config.protocol, ""):
            raise ConnectionError
    return engine


def open_store(
    config: MooncakeConfig,
    host: str,
    *,
    segment_bytes: int = 0,
    local_buffer_bytes: int = 0,
    engine: Any = None,
    **options: object,
) -> Any:
    """Connect to Mooncake Store, and return the library's client. Peers reach the client at `host`.

    `engine` is the Mooncake transfer engine to use. If it is None, the library creates one.
    `options` go to the library's `setup`. Pass only those that differ from the default, because
    older builds lack some.
    """
    _select_ip_version(host)
    name = url_host(host)
    if engine is not None:
        name = join_host_port(host, engine.get_rpc_port())
        options["engine"] = engine.get_engine()
    if config.tenant_id != MooncakeConfig.tenant_id:
        options["tenant_id"] = config.tenant_id
    if config.metadata_server != PEER_TO_PEER:  # or it advertises the first address that it finds
        os.environ.setdefault("MC_TCP_BIND_ADDRESS", host)
    devices = "" if config.protocol in ("tcp", METADATA_ONLY) else config.devices
    sizes = (segment_bytes, local_buffer_bytes)
    arguments = (name, config.metadata_server, *sizes, config.protocol, devices)
    with _capture_start_errors(config):
        store = load("store").MooncakeDistributedStore()
        try:
            code = store.setup(*arguments, config.master_server_address, **options)
        except TypeError:
            raise SettingsError(
                f"this Mooncake is too old for one of {', '.join(options)}; upgrade it"
            ) from None
        if code:
            raise ConnectionError
    return store


@contextmanager
def _capture_start_errors(config: MooncakeConfig) -> Iterator[None]:
    """Capture stderr while the library starts, and convert a failure to a `StoreError`.

    The library logs errors even in a successful start, and reports the cause of a failed start only
    on stderr.
    """
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        stderr = os.dup(2)
        if _owns_stderr.get() and os.environ["MC_LOG_LEVEL"] == _QUIET["MC_LOG_LEVEL"]:
            os.dup2(log.fileno(), 2)
        try:
            yield
        except ConnectionError:
            log.seek(0)
            errors = (line.partition("] ")[2].strip() for line in log if line.startswith("E"))
            causes = [e for e in dict.fromkeys(errors) if "Local segment descriptor" not in e]
            cause = "; ".join(causes[:3]).replace(config.metadata_server, "metadata_server")
            if not cause and config.protocol == ASCEND:
                cause = "see its log; the protocol ascend needs its npu build, CANN and an NPU"
            raise StoreError(
                f"cannot join Mooncake at {config.master_server_address}: {cause or 'see its log'}"
            ) from None
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)
