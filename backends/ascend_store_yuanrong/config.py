"""Which worker to use, and how: from a URL, or as vllm-ascend is told."""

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
    "remote H2D fills device memory alone, and pages pass through host memory, "
    "by way of this host's worker"
)
_NOT_NEEDED = {
    "remote_h2d_transport_backend": "it is for remote H2D, and pages pass through host memory",
    "enable_fabric_mem": "it is for remote H2D, and pages pass through host memory",
    "enable_dev_mem_pregister": "Yuanrong is given no device memory",
    "get_sub_timeout_ms": "a load follows a lookup, so it never waits for a key to appear",
    "use_layerwise": "whole pages are loaded, asynchronously",
}


class Config(NamedTuple):
    worker: tuple[str, int]
    connect_timeout_ms: int
    """0 if not given, as is the next."""
    request_timeout_ms: int
    is_exclusive: bool
    notes: tuple[str, ...]


class _Given(NamedTuple):
    key: str
    value: object
    name: str
    """As the user knows it."""


def read_config(address: str, env: Mapping[str, str]) -> Config:
    """A URL beats the file, which beats the variables. They are not merged."""
    variables = [name for name in _VARIABLES if env.get(name)]
    if address.lower() != "yuanrong":
        source, given = "the URL", _from_url(address)
        unused = [name for name in (_FILE, *variables) if env.get(name)]
    elif env.get(_FILE):
        source, given, unused = env[_FILE], _from_file(Path(env[_FILE])), variables
    elif "DS_WORKER_ADDR" in variables:
        source, unused = "DS_WORKER_ADDR", []
        given = [_Given(_VARIABLES[name], env[name], name) for name in variables]
    else:
        raise SettingsError(f"yuanrong needs {_FILE}, DS_WORKER_ADDR or yuanrong://HOST:PORT")

    values, notes = {}, [f"{name} is not used: {source} names the worker" for name in unused]
    for key, value, name in given:
        if key not in _TYPES:
            raise SettingsError(f"{name} is unknown; the keys are {', '.join(_TYPES)}")
        if key in values:
            raise SettingsError(f"{name} is given twice")
        if value is None:  # the default
            continue
        try:
            values[key] = msgspec.convert(value, _TYPES[key], strict=False)
        except msgspec.ValidationError as error:
            raise SettingsError(f"{name}: {error}") from None
        if key == "enable_remote_h2d" and values[key]:
            notes.append(f"{name} is not needed: {_REMOTE_H2D}")
        if key in _NOT_NEEDED:
            notes.append(f"{name} is not needed: {_NOT_NEEDED[key]}")
    return Config(
        _worker(values.get("worker_addr", ""), source),
        values.get("connect_timeout_ms", 0),
        values.get("request_timeout_ms", 0),
        values.get("enable_exclusive_connection", False),
        tuple(notes),
    )


def _from_url(url: str) -> list[_Given]:
    scheme, _, rest = url.partition("://")
    if scheme.lower() != "yuanrong":
        raise SettingsError("expected yuanrong or yuanrong://HOST:PORT")
    worker, _, query = rest.partition("?")
    pairs = [("worker_addr", worker.removesuffix("/")), *parse_qsl(query, keep_blank_values=True)]
    return [_Given(key, value, f"{key!r} in the URL") for key, value in pairs]


def _from_file(path: Path) -> list[_Given]:
    return [_Given(key, value, f"{key!r} in {path}") for key, value in read_pairs(_FILE, path)]


def _worker(address: str, source: str) -> tuple[str, int]:
    address = address.strip()
    try:
        parts = urlsplit(f"//{address}")
        if parts.hostname and parts.port and parts.netloc == address and "@" not in address:
            return parts.hostname, parts.port
    except ValueError:
        pass
    raise SettingsError(f"{source} must give the worker's address (worker_addr) as HOST:PORT")
