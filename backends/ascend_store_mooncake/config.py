"""Reads Mooncake's configuration from a URL or vllm-ascend's JSON file, and from variables.

All three sources use the same keys, which are the fields of `MooncakeConfig`.
"""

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
_DEVICE_MEMORY_ONLY = "is for memory that the device allocates, and pages pass through host memory"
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
_PREFETCH_NOT_NEEDED = "a page is fetched as soon as its request is admitted"
_NOT_NEEDED = {
    "local_buffer_size": "only reads from files need that buffer, and its size is fixed",
    "prefer_alloc_in_same_node": "the master chooses the owner, unless preferred_segment does",
    "enable_offload": "pages are read in small batches, whether or not an owner has a disk",
    "enable_ssd_prefetch": _PREFETCH_NOT_NEEDED,
    "ssd_prefetch_cooldown_sec": _PREFETCH_NOT_NEEDED,
    "ssd_prefetch_dedup_ttl_sec": _PREFETCH_NOT_NEEDED,
}


def _parse_text(value: object) -> str:
    if not isinstance(value, str) or not value.isprintable():
        raise ValueError("expected text")
    return value


def _parse_flag(value: object) -> bool:
    word = str(value).lower()
    if word not in ("true", "1", "yes", "on", "false", "0", "no", "off"):
        raise ValueError("expected true or false")
    return word in ("true", "1", "yes", "on")


def _parse_number(value: object) -> int:
    if not re.fullmatch(r"[0-9]{1,5}", str(value)) or not 0 < int(str(value)) < 65536:
        raise ValueError("expected a whole number from 1 to 65535")
    return int(str(value))


def _parse_size(value: object) -> int:
    """Parse a size as vllm-ascend does. Unlike in the pool's own settings, a GB is 1024 MB."""
    match = re.fullmatch(r"((?:[0-9]*\.)?[0-9]+)\s*(?:([kmgt])i?)?b?", str(value).lower())
    if not match:
        raise ValueError("expected a size such as 1073741824, 512MB or 1.5GB")
    size = int(Decimal(match[1]) * 1024 ** " kmgt".index(match[2] or " "))
    if size and not 1 << 20 <= size <= 1 << 50:
        raise ValueError("expected 0, or 1MB to 1024TB; a number without a unit is bytes")
    return size


def _parse_protocol(value: object) -> str:
    name = _parse_text(value).lower()
    if name in _DEVICE_MEMORY_PROTOCOLS:
        raise ValueError(f"{name} {_DEVICE_MEMORY_ONLY}; use tcp or rdma")
    if name not in (*_HOST_PROTOCOLS, ASCEND):
        raise ValueError(f"{name} does not move host memory over a network; use tcp or rdma")
    return name


def _parse_endpoints(master: str) -> list[tuple[str, int]]:
    found: list[tuple[str, int]] = []
    for endpoint in re.split(r"\s*[;,]\s*", master.removeprefix("etcd://")):
        match = re.fullmatch(rf"({_HOST}):([0-9]+)", endpoint)
        if not match or (found and not master.startswith("etcd://")):
            raise ValueError("expected HOST:PORT, or etcd://HOST:PORT;HOST:PORT")
        found.append((match[1].strip("[]"), _parse_number(match[2])))
    return found


def _parse_master(value: object) -> str:
    _parse_endpoints(_parse_text(value))
    return re.sub(r"\s*[;,]\s*", ";", _parse_text(value))


def _parse_hostname(value: object) -> str:
    """Parse a host name or address. An IPv6 address is returned without brackets."""
    host = _parse_text(value).removeprefix("[").removesuffix("]")
    try:
        is_valid = not ipaddress.ip_address(host).is_unspecified
    except ValueError:
        is_valid = re.fullmatch(_NAME, _parse_text(value)) is not None
    if not is_valid:
        raise ValueError("expected one name or address of this host, without a port")
    return host


def _parse_devices(value: object) -> str:
    names = value if isinstance(value, list) else [value]
    devices = (name.strip() for entry in names for name in _parse_text(entry).split(","))
    return ",".join(dict.fromkeys(filter(None, devices)))


def _parse_segment(value: object) -> str | bool:
    """Parse `preferred_segment`, which is a flag in vllm-ascend and a segment's name in vLLM."""
    return _parse_text(value) if ":" in str(value) else _parse_flag(value)


def _parse_mode(value: object) -> str:
    if value not in ("embedded", "standalone-store"):
        raise ValueError("expected embedded or standalone-store")
    return _parse_text(value)


def _parse_folder(value: object) -> str:
    if not Path(_parse_text(value)).is_absolute():
        raise ValueError("expected an absolute path")
    return _parse_text(value)


def _key(parse: Callable[[object], object], default: object) -> Any:
    """Declare a configuration key, with its parser and its default."""
    return field(default=default, metadata={"parse": parse})


@dataclass(frozen=True, repr=False)  # metadata_server can hold a password
class MooncakeConfig:
    """Mooncake's parsed configuration. docs/guides/storage/mooncake.md describes each key."""

    master_server_address: str = _key(_parse_master, "")
    metadata_server: str = _key(_parse_text, PEER_TO_PEER)
    protocol: str = _key(_parse_protocol, "tcp")
    device_name: str = _key(_parse_devices, "")
    device_name_per_gpu: str = _key(_parse_devices, "")
    local_hostname: str = _key(_parse_hostname, "")
    tenant_id: str = _key(_parse_text, "default")
    replica_num: int = _key(_parse_number, 1)
    preferred_segment: str | bool = _key(_parse_segment, False)
    """The segment in which this client prefers to store its values: a segment's name, True for the
    segment that this client contributes, or False for no preference.
    """
    mode: str = _key(_parse_mode, "embedded")
    global_segment_size: int = _key(_parse_size, 0)
    enable_ssd_offload: bool = _key(_parse_flag, False)
    ssd_offload_path: str = _key(_parse_folder, "")
    enable_client_http_server: bool = _key(_parse_flag, False)
    client_http_port: int = _key(_parse_number, 9300)
    notes: tuple[str, ...] = ()

    @property
    def endpoints(self) -> list[tuple[str, int]]:
        """The master's address, or the addresses of the etcd cluster that names the master."""
        return _parse_endpoints(self.master_server_address)

    @property
    def devices(self) -> str:
        """The names of all configured network cards. Cards that were listed per GPU are all
        included, because one client serves all of the host's GPUs.
        """
        return self.device_name or self.device_name_per_gpu


_PARSERS = {key.name: key.metadata["parse"] for key in fields(MooncakeConfig) if key.metadata}


def read_config(address: str, env: Mapping[str, str]) -> MooncakeConfig:
    """Return the configuration, or raise `SettingsError`.

    A URL overrides the environment variables, which override the file. The file is read only if
    `address` is the bare name `mooncake`.
    """
    if env.get("ASCEND_ENABLE_USE_FABRIC_MEM", "").strip() == "1":
        raise SettingsError(
            f"ASCEND_ENABLE_USE_FABRIC_MEM=1 {_DEVICE_MEMORY_ONLY}; unset it on every member, "
            "and the store uses the NPUs' RoCE network"
        )
    path = env.get("MOONCAKE_CONFIG_PATH", "")
    is_url = address.lower() != "mooncake"
    where = "the URL" if is_url else path
    pairs = _from_url(address) if is_url else _from_file(path)
    given = _values_with_sources(pairs, where)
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
        values.setdefault("protocol", ASCEND)  # vllm-ascend's default
    if values.get("protocol") != ASCEND:
        unused |= {
            name: "it is for the protocol ascend" for name in _DEVICE_VARIABLES if env.get(name)
        }
    if not is_url and values.get("mode") != "standalone-store":
        values.setdefault("global_segment_size", 1 << 30)
    if values.get("preferred_segment") is True and values.get("protocol") != ASCEND:
        del values["preferred_segment"]
        unused["preferred_segment"] = (
            "true is for the protocol ascend, where each rank has a segment"
        )
    unused |= _check(MooncakeConfig(**values), where)
    notes = tuple(f"{name} is not needed here: {reason}" for name, reason in unused.items())
    return MooncakeConfig(**values, notes=notes)


def _check(config: MooncakeConfig, where: str) -> dict[str, str]:
    """Raise `SettingsError` if keys conflict. Return the keys that have no effect, with reasons."""
    if not config.master_server_address:
        raise SettingsError(f"{where} has no master_server_address, and MOONCAKE_MASTER is not set")
    if config.device_name and config.device_name_per_gpu:
        raise SettingsError(f"{where} has both device_name and device_name_per_gpu; keep one")
    if config.mode == "standalone-store" and config.global_segment_size:
        raise SettingsError(
            "mode standalone-store contributes no memory; set global_segment_size to 0"
        )
    if config.enable_ssd_offload and not config.ssd_offload_path:
        raise SettingsError(f"enable_ssd_offload in {where} needs ssd_offload_path")
    unused = {}
    if config.devices and config.protocol == "tcp":
        key = "device_name" if config.device_name else "device_name_per_gpu"
        unused[key] = "the protocol is tcp"
    if config.ssd_offload_path and not config.enable_ssd_offload:
        unused["ssd_offload_path"] = "enable_ssd_offload is off"
    if (
        config.client_http_port != MooncakeConfig.client_http_port
        and not config.enable_client_http_server
    ):
        unused["client_http_port"] = "enable_client_http_server is off"
    return unused


def _values_with_sources(
    pairs: list[tuple[str, object]], where: str
) -> dict[str, tuple[object, str]]:
    """Return each key's value and its source. Raise `SettingsError` for unknown or repeated keys.

    A null or blank value selects the default, as in vllm-ascend.
    """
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
