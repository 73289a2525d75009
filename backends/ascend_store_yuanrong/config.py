"""Reads Yuanrong's configuration from a URL, or from vllm-ascend's file or variables."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, NamedTuple
from urllib.parse import parse_qsl, urlsplit

import msgspec

from ascend_store.backend.config_file import read_pairs
from ascend_store.core.errors import SettingsError

_FILE = "YR_CONFIG_PATH"
_VARIABLES = {
    "DS_WORKER_ADDR": "worker_addr",
    "DS_ENABLE_EXCLUSIVE_CONNECTION": "enable_exclusive_connection",
    "DS_ENABLE_REMOTE_H2D": "enable_remote_h2d",
}
_Milliseconds = Annotated[int, msgspec.Meta(ge=0, lt=1 << 31)]
_TYPES: dict[str, object] = {
    "worker_addr": str,
    "connect_timeout_ms": _Milliseconds,
    "request_timeout_ms": _Milliseconds,
    "enable_exclusive_connection": bool,
    "enable_remote_h2d": bool,
    "remote_h2d_transport_backend": str,
    "enable_fabric_mem": bool,
    "enable_dev_mem_pregister": bool,
    "get_sub_timeout_ms": _Milliseconds,
    "use_layerwise": bool,
}
_REMOTE_H2D = (
    "remote H2D writes only to device memory, and pages pass through host memory, "
    "by way of this host's worker"
)
_NOT_NEEDED = {
    "remote_h2d_transport_backend": "it is for remote H2D, and pages pass through host memory",
    "enable_fabric_mem": "it is for remote H2D, and pages pass through host memory",
    "enable_dev_mem_pregister": "Yuanrong is given no device memory",
    "get_sub_timeout_ms": "a load follows a lookup, so it never waits for a key to appear",
    "use_layerwise": "whole pages are loaded, asynchronously",
}


class YuanrongConfig(NamedTuple):
    """The parsed configuration. A timeout is 0 if it was not given."""

    worker: tuple[str, int]
    connect_timeout_ms: int
    request_timeout_ms: int
    is_exclusive: bool
    notes: tuple[str, ...]


class _Setting(NamedTuple):
    key: str
    value: object
    name: str
    """The name of this setting in errors and notes: its key and the URL or file that gave it, or
    the name of its environment variable.
    """


def read_config(address: str, env: Mapping[str, str]) -> YuanrongConfig:
    """Return the configuration, or raise `SettingsError`.

    Only one source is used: a URL, or else the file, or else the environment variables.
    """
    variables = [name for name in _VARIABLES if env.get(name)]
    if address.lower() != "yuanrong":
        source, given = "the URL", _from_url(address)
        unused = [name for name in (_FILE, *variables) if env.get(name)]
    elif env.get(_FILE):
        source, given, unused = env[_FILE], _from_file(Path(env[_FILE])), variables
    elif "DS_WORKER_ADDR" in variables:
        source, unused = "DS_WORKER_ADDR", []
        given = [_Setting(_VARIABLES[name], env[name], name) for name in variables]
    else:
        raise SettingsError(f"yuanrong needs {_FILE}, DS_WORKER_ADDR or yuanrong://HOST:PORT")

    values, notes = {}, [f"{name} is not used: {source} names the worker" for name in unused]
    for key, value, name in given:
        if key not in _TYPES:
            raise SettingsError(f"{name} is unknown; the keys are {', '.join(_TYPES)}")
        if key in values:
            raise SettingsError(f"{name} is given twice")
        if value is None:  # null selects the default
            continue
        try:
            values[key] = msgspec.convert(value, _TYPES[key], strict=False)
        except msgspec.ValidationError as error:
            raise SettingsError(f"{name}: {error}") from None
        if key == "enable_remote_h2d" and values[key]:
            notes.append(f"{name} is not needed: {_REMOTE_H2D}")
        if key in _NOT_NEEDED:
            notes.append(f"{name} is not needed: {_NOT_NEEDED[key]}")
    return YuanrongConfig(
        _parse_worker_address(values.get("worker_addr", ""), source),
        values.get("connect_timeout_ms", 0),
        values.get("request_timeout_ms", 0),
        values.get("enable_exclusive_connection", False),
        tuple(notes),
    )


def _from_url(url: str) -> list[_Setting]:
    scheme, _, rest = url.partition("://")
    if scheme.lower() != "yuanrong":
        raise SettingsError("expected yuanrong or yuanrong://HOST:PORT")
    worker, _, query = rest.partition("?")
    pairs = [("worker_addr", worker.removesuffix("/")), *parse_qsl(query, keep_blank_values=True)]
    return [_Setting(key, value, f"{key!r} in the URL") for key, value in pairs]


def _from_file(path: Path) -> list[_Setting]:
    return [_Setting(key, value, f"{key!r} in {path}") for key, value in read_pairs(_FILE, path)]


def _parse_worker_address(address: str, source: str) -> tuple[str, int]:
    address = address.strip()
    try:
        parts = urlsplit(f"//{address}")
        if parts.hostname and parts.port and parts.netloc == address and "@" not in address:
            return parts.hostname, parts.port
    except ValueError:
        pass
    raise SettingsError(f"{source} must give the worker's address (worker_addr) as HOST:PORT")
