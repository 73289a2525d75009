"""The one schema of settings, and the order in which their sources win."""

import difflib
import functools
import logging
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from decimal import Decimal
from pathlib import Path
from typing import Any

from ascend_store.compat import tomllib
from ascend_store.core.errors import SettingsError

logger = logging.getLogger(__name__)

_PREFIX = "ASCEND_STORE_"
_MAX_VALUE_CHARS, _MAX_FILE_BYTES = 4096, 1 << 20
# What Kubernetes puts into every Pod for a Service whose name starts with ours.
_SERVICE_LINK = re.compile(r"_(SERVICE_HOST|SERVICE_PORT(_\w+)?|PORT|PORT_\d+_(TCP|UDP|SCTP)\w*)$")
_NOT_SETTINGS = {"address", "ca", "cert", "key", "token", "token_file", "engine_url", "npu_kernel"}
"""Variables that the command line reads, and one that the NPU's device does."""
_BYTES = {"": 1, "b": 1} | {
    letter + suffix: base**power
    for power, letter in enumerate("kmgtp", 1)
    for suffix, base in (("", 1000), ("b", 1000), ("i", 1024), ("ib", 1024))
}
_SECONDS: dict[str, int | Decimal] = {
    "": 1,
    "ms": Decimal("0.001"),
    "s": 1,
    "m": 60,
    "min": 60,
    "h": 3600,
    "d": 86400,
}
_TRUTH = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(
    ("false", "no", "off", "0"), False
)


def _quantity(value: object, units: Mapping[str, int | Decimal], example: str) -> Decimal:
    match = re.fullmatch(r"((?:[0-9]*\.)?[0-9]+(?:e[+-]?[0-9]{1,2})?)\s*([a-z]*)", _word(value))
    if not match or match[2] not in units:
        raise ValueError(f"expected {example}")
    return Decimal(match[1]) * units[match[2]]


def _word(value: object) -> str:
    return str(value).strip().lower()


def parse_size(value: object) -> int:
    size = int(_quantity(value, _BYTES, "a size such as 64GiB, 64 GB or 1.5t"))
    if not 1 << 20 <= size <= 1 << 50:
        raise ValueError("expected between 1MiB and 1PiB; a number without a unit is bytes")
    return size


def _size_or_zero(value: object) -> int:
    return parse_size(value) if _quantity(value, _BYTES, "0, or a size such as 64GiB") else 0


def parse_duration(value: object) -> float:
    seconds = float(_quantity(value, _SECONDS, "a duration such as 500ms, 2s or 15m"))
    if not 0 < seconds <= 365 * 86400:
        raise ValueError("expected more than 0 and at most 365d")
    return seconds


def _duration_or_zero(value: object) -> float:
    return (
        parse_duration(value) if _quantity(value, _SECONDS, "0, or a duration such as 15m") else 0.0
    )


def _flag(value: object) -> bool:
    if _word(value) not in _TRUTH:
        raise ValueError("expected true or false")
    return _TRUTH[_word(value)]


def _threads(value: object) -> int:
    if not _word(value).isdecimal() or not 1 <= int(_word(value)) <= 64:
        raise ValueError("expected a whole number from 1 to 64")
    return int(_word(value))


def _text(value: object) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | Path):
        raise ValueError("expected text")
    return str(value)


def _path(value: object) -> Path:
    if not _text(value) or "\0" in _text(value):
        raise ValueError("expected a path")
    return Path(_text(value)).expanduser().absolute()


def _address(value: object) -> str:
    return "" if _word(value) == "none" else _text(value).strip()


def _name(value: object) -> str:
    if not 0 < len(name := _text(value).strip()) <= 253 or not name.isprintable():
        raise ValueError("expected a name of 1 to 253 printable characters")
    return name


def _name_or_nothing(value: object) -> str:
    return _text(value) and _name(value)


def _host_and_port(value: object) -> str:
    """A port alone is on loopback. Port 0 is any that is free."""
    if not (address := _address(value)):
        return ""
    match = re.fullmatch(r"(?:(\[[0-9a-fA-F:.]+\]|[\w.-]+):)?([0-9]{1,5})", address)
    if not match or int(match[2]) > 65535:
        raise ValueError("expected a port, or an address such as 0.0.0.0:7400 or [::1]:7400")
    return f"{match[1] or '127.0.0.1'}:{int(match[2])}"


def _one_of(*words: str) -> Callable[[object], str]:
    def parse(value: object) -> str:
        if _word(value) not in words:
            raise ValueError(f"expected {', '.join(words[:-1])} or {words[-1]}")
        return _word(value)

    return parse


def _read(parse: Callable[[object], object]) -> dict[str, object]:
    return {"parse": parse}


def default_dir() -> Path:
    given = (os.environ.get(name) for name in ("TMPDIR", "TEMP", "TMP"))
    return _temporary_folder(*filter(None, given)) / f"ascend-store-{os.getuid()}"


@functools.cache
def _temporary_folder(*given: str) -> Path:
    """Choose as `tempfile.gettempdir` does, but by permissions and not by a trial write.

    That write fails while the disk is full, and a process would then look for its node elsewhere.
    """
    for name in (*given, "/tmp", "/var/tmp", "/usr/tmp", os.curdir):
        if os.access(name, os.W_OK | os.X_OK) and Path(name).is_dir():
            return Path(name).absolute()
    return Path("/tmp")  # A container that can write nowhere may still be given another `dir`.


@dataclass(frozen=True)
class Settings:
    """docs/reference/settings.md describes each field."""

    dir: Path = field(default_factory=default_dir, metadata=_read(_path))
    memory: int | None = field(default=None, metadata=_read(parse_size))
    eviction: str = field(default="learned", metadata=_read(_one_of("learned", "lru")))
    max_keep: float = field(default=0.0, metadata=_read(_duration_or_zero))
    disk: Path | None = field(default=None, metadata=_read(_path))
    disk_size: int | None = field(default=None, metadata=_read(parse_size))
    backend: str = field(default="", repr=False, metadata=_read(_address))
    backend_memory: int | None = field(default=None, metadata=_read(_size_or_zero))
    tier_timeout: float = field(default=2.0, metadata=_read(parse_duration))
    refresh_interval: float = field(default=30.0, metadata=_read(parse_duration))
    grace_period: float = field(default=20.0, metadata=_read(parse_duration))
    autostart: bool = field(default=True, metadata=_read(_flag))
    idle_exit: float = field(default=900.0, metadata=_read(parse_duration))
    lookup_timeout: float = field(default=0.5, metadata=_read(parse_duration))
    transfer_timeout: float = field(default=3.0, metadata=_read(parse_duration))
    copy_threads: int = field(default=4, metadata=_read(_threads))
    transfer: str = field(default="auto", metadata=_read(_one_of("auto", "node", "direct")))
    staging_memory: int = field(default=1 << 30, metadata=_read(parse_size))
    cache_prefix: str = field(default="", metadata=_read(_text))
    weights_id: str = field(default="", metadata=_read(_text))
    enable_lookup: bool | None = field(default=None, metadata=_read(_flag))
    save_decode_cache: bool | None = field(default=None, metadata=_read(_flag))
    on_load_failure: str = field(default="recompute", metadata=_read(_one_of("recompute", "fail")))
    handover: bool = field(default=False, metadata=_read(_flag))
    handover_timeout: float = field(default=10.0, metadata=_read(parse_duration))
    tenant: str = field(default="default", metadata=_read(_name))
    engine_name: str = field(default="", metadata=_read(_name_or_nothing))
    node_name: str = field(default="", metadata=_read(_name_or_nothing))
    state_dir: Path | None = field(default=None, metadata=_read(_path))
    admin_dir: Path | None = field(default=None, metadata=_read(_path))
    admin: str = field(default="", metadata=_read(_host_and_port))
    admin_cert: Path | None = field(default=None, metadata=_read(_path))
    admin_key: Path | None = field(default=None, metadata=_read(_path))
    admin_client_ca: Path | None = field(default=None, metadata=_read(_path))
    admin_token_file: Path | None = field(default=None, metadata=_read(_path))
    admin_read_token_file: Path | None = field(default=None, metadata=_read(_path))
    insecure: bool = field(default=False, metadata=_read(_flag))
    fleet: str = field(default="", repr=False, metadata=_read(_address))
    metrics: str = field(default="", metadata=_read(_host_and_port))
    log_format: str = field(default="plain", metadata=_read(_one_of("plain", "json")))

    def as_given(self) -> dict[str, object]:
        """As JSON values, from which `load_settings` makes the same in another process."""
        return {name: str(v) if isinstance(v, Path) else v for name, v in vars(self).items()}


_PARSERS = {setting.name: setting.metadata["parse"] for setting in fields(Settings)}


def load_settings(
    given: Mapping[str, object],
    env: Mapping[str, str] = os.environ,
    defaults: Mapping[str, object] | None = None,
) -> Settings:
    """Flags or connector keys beat the environment, which beats the file named by `config`."""
    given = {name: value for name, value in given.items() if value is not None}
    from_env = _from_env(env)
    config = given.pop("config", from_env.pop("config", None))
    values: dict[str, Any] = dict(defaults or {})
    if config is not None:
        path = _parse(_path, config, "config")
        values |= _parse_all(_from_file(path), lambda name: f"{name!r} in {path}")
    values |= _parse_all(from_env, lambda name: _PREFIX + name.upper())
    values |= _parse_all(given, repr)
    return Settings(**values)


def _from_env(env: Mapping[str, str]) -> dict[str, object]:
    found: dict[str, object] = {}
    for variable, value in env.items():
        if not variable.startswith(_PREFIX) or not value:
            continue
        name = variable.removeprefix(_PREFIX).lower()
        if name in _PARSERS or name == "config":
            found[name] = value
        elif name not in _NOT_SETTINGS and not _SERVICE_LINK.search(variable):
            _warn_once(variable)
    return found


@functools.cache
def _warn_once(variable: str) -> None:
    hint = _suggest(variable.removeprefix(_PREFIX), lambda near: _PREFIX + near.upper())
    logger.warning("ignoring the unknown variable %s: %s", variable, hint)


def read_file(path: Path, what: str) -> bytes:
    """A file of settings or credentials. `what` is the setting or variable that names it."""
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        raise SettingsError(f"{what}: cannot read {path}: {error.strerror}") from None
    if len(data) > _MAX_FILE_BYTES:
        raise SettingsError(f"{what}: {path} is over the limit of {format_size(_MAX_FILE_BYTES)}")
    return data


def _from_file(path: Path) -> dict[str, object]:
    data = read_file(path, "setting config")
    try:
        return tomllib.loads(data.decode("utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise SettingsError(f"setting config: {path} is not TOML in UTF-8: {error}") from None


def _parse_all(values: Mapping[str, object], where: Callable[[str], str]) -> dict[str, Any]:
    for name in values:
        if name not in _PARSERS:
            raise SettingsError(f"unknown setting {where(name)}: {_suggest(name, repr)}")
    return {name: _parse(_PARSERS[name], value, where(name)) for name, value in values.items()}


def _parse(parse: Callable[[object], Any], value: object, where: str) -> Any:
    # These two do not repeat the value, which may be a URL with a password.
    if len(text := str(value)) > _MAX_VALUE_CHARS:
        raise SettingsError(
            f"setting {where} is {len(text):,} characters: expected at most {_MAX_VALUE_CHARS:,}"
        )
    if re.search("[\ud800-\udfff]", text):
        raise SettingsError(f"setting {where} is not valid text: expected UTF-8")
    try:
        return parse(value)
    except (ValueError, RuntimeError) as error:  # the second is pathlib's, for an unknown ~user
        raise SettingsError(f"setting {where} is {value!r}: {error}") from None


def _suggest(name: str, spell: Callable[[str], str]) -> str:
    if near := difflib.get_close_matches(name.lower(), _PARSERS, n=1):
        return f"did you mean {spell(near[0])}?"
    return "the settings are " + ", ".join(_PARSERS)


def format_size(size_bytes: float) -> str:
    units = ["B", "KiB", "MiB", "GiB", "TiB"]
    while size_bytes >= 1024 and len(units) > 1:
        size_bytes /= 1024
        del units[0]
    return f"{size_bytes:.1f}".removesuffix(".0") + " " + units[0]
