"""A URL, or vllm-ascend's JSON file, and the variables beside them, read through one table."""

import difflib
import ipaddress
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from decimal import Decimal
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl

from ascend_store.backend.config_file import read_pairs
from ascend_store.core.errors import SettingsError

PEER_TO_PEER = "P2PHANDSHAKE"
ASCEND = "ascend"

_HOST_PROTOCOLS = ("tcp", "rdma", "efa", "barex", "ub", "cxl")
_DEVICE_MEMORY_PROTOCOLS = (
    "ubshmem",
    "nvlink",
    "nvlink_intra",
    "hip",
    "musa",
    "maca",
    "sunrise_link",
)
_FROM_HOST = "is for memory that the device allocates, and pages pass through host memory"
_NAME = r"[\w.-]+"
_HOST = rf"{_NAME}|\[[0-9a-fA-F:.]+\]"

_VARIABLES = {
    "MOONCAKE_MASTER": "master_server_address",
    "MOONCAKE_GLOBAL_SEGMENT_SIZE": "global_segment_size",
    "MOONCAKE_REQUESTER_LOCAL_HOSTNAME": "local_hostname",
    "MOONCAKE_PREFERRED_SEGMENT": "preferred_segment",
}
_DEVICE_VARIABLES = (
    "ASCEND_GLOBAL_RESOURCE_CONFIG",
    "ASCEND_BUFFER_POOL",
    "ASCEND_LOCAL_COMM_RES",
    "ASCEND_CONNECT_TIMEOUT",
    "ASCEND_TRANSFER_TIMEOUT",
)
_FETCHES_AT_ONCE = "a page is fetched as soon as its request is admitted"
_NOT_NEEDED = {
    "local_buffer_size": "only reads from files need that buffer, and its size is fixed",
    "prefer_alloc_in_same_node": "the master chooses the owner, unless preferred_segment does",
    "enable_offload": "pages are read in small batches, whether or not an owner has a disk",
    "enable_ssd_prefetch": _FETCHES_AT_ONCE,
    "ssd_prefetch_cooldown_sec": _FETCHES_AT_ONCE,
    "ssd_prefetch_dedup_ttl_sec": _FETCHES_AT_ONCE,
}


def _text(value: object) -> str:
    if not isinstance(value, str) or not value.isprintable():
        raise ValueError("expected text")
    return value


def _flag(value: object) -> bool:
    word = str(value).lower()
    if word not in ("true", "1", "yes", "on", "false", "0", "no", "off"):
        raise ValueError("expected true or false")
    return word in ("true", "1", "yes", "on")


def _number(value: object) -> int:
    if not re.fullmatch(r"[0-9]{1,5}", str(value)) or not 0 < int(str(value)) < 65536:
        raise ValueError("expected a whole number from 1 to 65535")
    return int(str(value))


def _size(value: object) -> int:
    """Unlike in our own settings, a GB is 1024 MB."""
    match = re.fullmatch(r"((?:[0-9]*\.)?[0-9]+)\s*(?:([kmgt])i?)?b?", str(value).lower())
    if not match:
        raise ValueError("expected a size such as 1073741824, 512MB or 1.5GB")
    size = int(Decimal(match[1]) * 1024 ** " kmgt".index(match[2] or " "))
    if size and not 1 << 20 <= size <= 1 << 50:
        raise ValueError("expected 0, or 1MB to 1024TB; a number without a unit is bytes")
    return size


def _protocol(value: object) -> str:
    name = _text(value).lower()
    if name in _DEVICE_MEMORY_PROTOCOLS:
        raise ValueError(f"{name} {_FROM_HOST}; use tcp or rdma")
    if name not in (*_HOST_PROTOCOLS, ASCEND):
        raise ValueError(f"{name} does not move host memory over a network; use tcp or rdma")
    return name


def _endpoints(master: str) -> list[tuple[str, int]]:
    found: list[tuple[str, int]] = []
    for endpoint in re.split(r"\s*[;,]\s*", master.removeprefix("etcd://")):
        match = re.fullmatch(rf"({_HOST}):([0-9]+)", endpoint)
        if not match or (found and not master.startswith("etcd://")):
            raise ValueError("expected HOST:PORT, or etcd://HOST:PORT;HOST:PORT")
        found.append((match[1].strip("[]"), _number(match[2])))
    return found


def _master(value: object) -> str:
    _endpoints(_text(value))
    return re.sub(r"\s*[;,]\s*", ";", _text(value))


def _hostname(value: object) -> str:
    """An IPv6 address may be given with or without brackets. The result has none."""
    host = _text(value).removeprefix("[").removesuffix("]")
    try:
        is_valid = not ipaddress.ip_address(host).is_unspecified
    except ValueError:
        is_valid = re.fullmatch(_NAME, _text(value)) is not None
    if not is_valid:
        raise ValueError("expected one name or address of this host, without a port")
    return host


def _devices(value: object) -> str:
    names = value if isinstance(value, list) else [value]
    each = (name.strip() for entry in names for name in _text(entry).split(","))
    return ",".join(dict.fromkeys(filter(None, each)))


def _segment(value: object) -> str | bool:
    """vllm-ascend has a flag under this name, and vLLM the name of a segment."""
    return _text(value) if ":" in str(value) else _flag(value)


def _mode(value: object) -> str:
    if value not in ("embedded", "standalone-store"):
        raise ValueError("expected embedded or standalone-store")
    return _text(value)


def _folder(value: object) -> str:
    if not Path(_text(value)).is_absolute():
        raise ValueError("expected an absolute path")
    return _text(value)


def _read(parse: Callable[[object], object], default: object) -> Any:
    return field(default=default, metadata={"parse": parse})


@dataclass(frozen=True, repr=False)  # metadata_server can hold a password
class Config:
    """docs/guides/storage/mooncake.md describes each key."""

    master_server_address: str = _read(_master, "")
    metadata_server: str = _read(_text, PEER_TO_PEER)
    protocol: str = _read(_protocol, "tcp")
    device_name: str = _read(_devices, "")
    device_name_per_gpu: str = _read(_devices, "")
    local_hostname: str = _read(_hostname, "")
    tenant_id: str = _read(_text, "default")
    replica_num: int = _read(_number, 1)
    preferred_segment: str | bool = _read(_segment, False)
    """The name of an owner's segment, or True for the segment that the client itself lends."""
    mode: str = _read(_mode, "embedded")
    global_segment_size: int = _read(_size, 0)
    enable_ssd_offload: bool = _read(_flag, False)
    ssd_offload_path: str = _read(_folder, "")
    enable_client_http_server: bool = _read(_flag, False)
    client_http_port: int = _read(_number, 9300)
    notes: tuple[str, ...] = ()

    @property
    def endpoints(self) -> list[tuple[str, int]]:
        """The master's, or those of the etcd that names it."""
        return _endpoints(self.master_server_address)

    @property
    def devices(self) -> str:
        """One client serves all of the host's GPUs."""
        return self.device_name or self.device_name_per_gpu


_PARSERS = {key.name: key.metadata["parse"] for key in fields(Config) if key.metadata}


def read_config(address: str, env: Mapping[str, str]) -> Config:
    """A URL beats the variables, which beat the file. Only the bare name reads the file."""
    if env.get("ASCEND_ENABLE_USE_FABRIC_MEM", "").strip() == "1":
        raise SettingsError(
            f"ASCEND_ENABLE_USE_FABRIC_MEM=1 {_FROM_HOST}; unset it on every member, "
            "and the store uses the NPUs' RoCE network"
        )
    path = env.get("MOONCAKE_CONFIG_PATH", "")
    is_url = address.lower() != "mooncake"
    where = "the URL" if is_url else path
    pairs = _from_url(address) if is_url else _from_file(path)
    given = _given(pairs, where)
    unused = {}
    if is_url and path:
        unused["MOONCAKE_CONFIG_PATH"] = "the backend is given as a URL"
    for variable, key in _VARIABLES.items():
        if not env.get(variable, "").strip():
            continue
        if is_url and key in given:
            unused[variable] = f"the URL gives {key}"
        else:
            given[key] = (env[variable].strip(), variable)

    values: dict[str, Any] = {}
    for key, (value, source) in given.items():
        if key in _NOT_NEEDED:
            unused[key] = _NOT_NEEDED[key]
            continue
        try:
            values[key] = _PARSERS[key](value)
        except ValueError as error:
            raise SettingsError(f"{source}: {error}") from None
    if not is_url:
        values.setdefault("protocol", ASCEND)  # as vllm-ascend has it
    if values.get("protocol") != ASCEND:
        unused |= {
            name: "it is for the protocol ascend" for name in _DEVICE_VARIABLES if env.get(name)
        }
    if not is_url and values.get("mode") != "standalone-store":
        values.setdefault("global_segment_size", 1 << 30)
    if values.get("preferred_segment") is True and values.get("protocol") != ASCEND:
        del values["preferred_segment"]
        unused["preferred_segment"] = "true is for the protocol ascend, with which each rank lends"
    unused |= _check(Config(**values), where)
    notes = tuple(f"{name} is not needed here: {reason}" for name, reason in unused.items())
    return Config(**values, notes=notes)


def _check(config: Config, where: str) -> dict[str, str]:
    """Refuses keys that contradict each other, and returns those that another makes needless."""
    if not config.master_server_address:
        raise SettingsError(f"{where} has no master_server_address, and MOONCAKE_MASTER is not set")
    if config.device_name and config.device_name_per_gpu:
        raise SettingsError(f"{where} has both device_name and device_name_per_gpu; keep one")
    if config.mode == "standalone-store" and config.global_segment_size:
        raise SettingsError("mode standalone-store lends no memory; set global_segment_size to 0")
    if config.enable_ssd_offload and not config.ssd_offload_path:
        raise SettingsError(f"enable_ssd_offload in {where} needs ssd_offload_path")
    unused = {}
    if config.devices and config.protocol == "tcp":
        key = "device_name" if config.device_name else "device_name_per_gpu"
        unused[key] = "the protocol is tcp"
    if config.ssd_offload_path and not config.enable_ssd_offload:
        unused["ssd_offload_path"] = "enable_ssd_offload is off"
    if config.client_http_port != Config.client_http_port and not config.enable_client_http_server:
        unused["client_http_port"] = "enable_client_http_server is off"
    return unused


def _given(pairs: list[tuple[str, object]], where: str) -> dict[str, tuple[object, str]]:
    """Each value with where it came from. A null or blank one is the default, as upstream."""
    known, keys = [*_PARSERS, *_NOT_NEEDED], [key for key, _ in pairs]
    given = {}
    for key, value in pairs:
        if key not in known:
            (near,) = difflib.get_close_matches(key.lower(), known, n=1, cutoff=0)
            raise SettingsError(f"unknown key {key!r} in {where}: the nearest is {near!r}")
        if keys.count(key) > 1:
            raise SettingsError(f"{where} gives {key} twice")
        value = value.strip() if isinstance(value, str) else value
        if value not in (None, ""):
            given[key] = (value, f"{key} in {where}")
    return given


def _from_url(url: str) -> list[tuple[str, object]]:
    match = re.fullmatch(r"mooncake(\+etcd)?://([^/?#@]+)/?(?:\?([^#]*))?", url, re.IGNORECASE)
    if not match:
        raise SettingsError(
            "expected mooncake://HOST:PORT?KEY=VALUE, mooncake+etcd://HOST:PORT,HOST:PORT?KEY=VALUE"
            " or the bare name mooncake"
        )
    if any("=" not in option for option in filter(None, (match[3] or "").split("&"))):
        raise SettingsError("each option in the URL must be KEY=VALUE")
    master = ("etcd://" if match[1] else "") + match[2]
    return [("master_server_address", master), *parse_qsl(match[3], keep_blank_values=True)]


def _from_file(path: str) -> list[tuple[str, object]]:
    if not path:
        raise SettingsError(
            "the bare name mooncake reads the file that MOONCAKE_CONFIG_PATH names; "
            "set that, or give mooncake://HOST:PORT"
        )
    return read_pairs("MOONCAKE_CONFIG_PATH", Path(path))
