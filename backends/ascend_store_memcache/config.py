"""Reads Memcache's client configuration from a URL, or from the file that vllm-ascend uses."""

import difflib
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from urllib.parse import SplitResult, parse_qsl, urlsplit

from ascend_store.core.errors import SettingsError
from ascend_store.settings import read_file

FILE = "MMC_LOCAL_CONFIG_PATH"

_ALL, _LOCAL, _DISK = "ock.mmc.", "ock.mmc.local_service.", "ubsio."
_META = _ALL + "meta_service_url"
_TIMEOUT = _ALL + "client.timeout.seconds"
_RELOAD = _ALL + "dynamic_config.enable"
_CONFIG_STORE = _LOCAL + "config_store_url"
_PROTOCOL = _LOCAL + "protocol"
_DRAM = _LOCAL + "dram.size"
_MAX_DRAM = _LOCAL + "max.dram.size"
_HBM = (_LOCAL + "hbm.size", _LOCAL + "max.hbm.size")
_STORAGE = _LOCAL + "storage.enabled"
_DISK_DEVICE_COUNT = _DISK + "standalone.device_count"

_TLS = ("enable", "ca.path", "ca.crl.path", "cert.path", "key.path", "key.pass.path")
_FORWARDED_KEYS = {
    _ALL: ("log_level", "tls.package.path", "config_store.tls.package.path"),
    _ALL + "client.": (
        "aggregate.io",
        "aggregate.num",
        "batch_option.chunk.count",
        "batch_option.chunk.size",
        "read_thread_pool.size",
        "retry_milliseconds",
        "write_thread_pool.size",
    ),
    _LOCAL: (
        "backend_id",
        "config_store_url_domain",
        "dram.best_effort.enabled",
        "hcom_url",
        "tag",
        "tag_op_info",
        "world_size",
    ),
} | {
    link + "tls.": (*_TLS, "decrypter.path")
    for link in (_ALL, _ALL + "config_store.", _LOCAL + "hcom.")
}
_NOT_NEEDED = {
    _RELOAD: "the file is read only when a client connects",
    _ALL + "dynamic_config.interval": "the file is read only when a client connects",
}
_DEVICE_ONLY = {
    _DISK_DEVICE_COUNT: "one process contributes this host's memory and disks, so it is 1",
    "MF_DEVICE_UB_QOS": "it applies only to a device_ protocol",
}
KEYS = {
    *(
        _META,
        _TIMEOUT,
        _CONFIG_STORE,
        _PROTOCOL,
        _DRAM,
        _MAX_DRAM,
        *_HBM,
        _STORAGE,
        _DISK_DEVICE_COUNT,
    ),
    *_NOT_NEEDED,
    *(prefix + name for prefix, names in _FORWARDED_KEYS.items() for name in names),
}
"""The configuration keys that Memcache 1.3.0 has. Any other key that starts with `ock.mmc.` or
`ubsio.` is passed to the library too.
"""

_HOST_PROTOCOLS = ("host_rdma", "host_urma", "host_tcp", "host_shm")
_DEVICE_PROTOCOLS = ("device_rdma", "device_sdma", "device_urma", "device_uboe")


@dataclass(frozen=True)
class MemcacheConfig:
    """The parsed configuration. The `for_` methods return the library's keys for each role."""

    values: Mapping[str, str]
    meta_service: SplitResult
    dram_bytes: int
    max_dram_bytes: int
    notes: tuple[str, ...]

    @property
    def device_protocol(self) -> str:
        return self.values[_PROTOCOL] if self.values[_PROTOCOL] in _DEVICE_PROTOCOLS else ""

    @property
    def uses_host_nic(self) -> bool:
        return self.values[_PROTOCOL] in ("host_rdma", "host_urma")

    @property
    def uses_tcp(self) -> bool:
        return self.values[_PROTOCOL] == "host_tcp"

    @property
    def hbm_bytes(self) -> int:
        return _parse_size(self.values.get(_HBM[0], "0"))

    @property
    def unknown_keys(self) -> list[str]:
        """The configured `ock.mmc.` keys that Memcache 1.3.0 lacks, each with a suggested
        correction. A later release may have them.
        """
        unknown = (key for key in self.values if key.startswith(_ALL) and key not in KEYS)
        return [f"{key}{_suggestion(key)}" for key in unknown]

    def for_client(self, timeout_s: int) -> dict[str, str]:
        """Return the library's configuration for a client that contributes no memory and no
        disks.
        """
        values = {key: value for key, value in self.values.items() if not key.startswith(_DISK)}
        timeout_s = min(timeout_s, int(values.get(_TIMEOUT, 60)))
        values |= dict.fromkeys(values.keys() & _HBM[:1], "0")
        return values | {_DRAM: "0", _STORAGE: "false", _TIMEOUT: str(timeout_s)}

    def for_rank(self, timeout_s: int, lend_bytes: int) -> dict[str, str]:
        """Return the library's configuration for an engine's rank. The rank contributes memory,
        including `lend_bytes` of host memory, only under a `device_` protocol such as
        `device_rdma`.
        """
        client = self.for_client(timeout_s)
        if self.device_protocol and (lend_bytes or self.hbm_bytes):
            return {**self.values, _DRAM: str(lend_bytes), _TIMEOUT: client[_TIMEOUT]}
        return client

    def for_lender(self, size_bytes: int) -> dict[str, str]:
        """Return the library's configuration for the one process that contributes this host's
        memory and disks.
        """
        disks = {_DISK_DEVICE_COUNT: "1"} if _DISK_DEVICE_COUNT in self.values else {}
        return {**self.values, _DRAM: str(size_bytes), **disks}


def read_config(address: str, env: Mapping[str, str]) -> MemcacheConfig:
    """Return the configuration for a URL or the bare name `memcache`, or raise `SettingsError`."""
    notes = []
    if address.lower() != "memcache":
        source, given = "the URL", _from_url(address)
        notes += [f"{FILE} is not used: the URL names the store"] if env.get(FILE) else []
    elif env.get(FILE):
        source, given = env[FILE], _from_file(Path(env[FILE]))
    else:
        raise SettingsError(f"memcache needs {FILE} or memcache://HOST:PORT")

    values: dict[str, str] = {}
    for key, value in given:
        if key in values:
            raise SettingsError(f"{key} is in {source} twice")
        try:
            _check(key, value)
        except ValueError as error:
            raise SettingsError(f"{key!r} in {source}: {error}") from None
        values[key] = value
    if not values:
        raise SettingsError(f"{FILE}: {source} has no keys")
    unused = _NOT_NEEDED | {"MMC_META_CONFIG_PATH": "it is for the MetaService"}
    if values.get(_PROTOCOL) not in _DEVICE_PROTOCOLS:
        unused |= _DEVICE_ONLY
        if any(_parse_size(values.get(key, "0")) for key in _HBM):
            raise SettingsError(
                f"{source} contributes HBM, which needs a device_ protocol; or set hbm.size and "
                "max.hbm.size to 0, and contribute with dram.size"
            )
    given_names = [*values, *(name for name in env if env[name])]
    notes += [f"{name} is not needed: {unused[name]}" for name in given_names if name in unused]

    meta_service = _parse_endpoint(values.setdefault(_META, "tcp://127.0.0.1:5000"))
    host = meta_service.netloc.rpartition(":")[0]
    defaults = {_CONFIG_STORE: f"tcp://{host}:6000", _PROTOCOL: "host_rdma", _MAX_DRAM: "1TB"}
    values = defaults | values | {_RELOAD: "false"}
    dram_bytes = _parse_size(values.get(_DRAM, "0" if source == "the URL" else "1GB"))
    if not dram_bytes and values.get(_STORAGE, "").lower() == "true":
        notes.append(f"{_STORAGE} has no effect: dram.size is 0, so this host contributes nothing")
    return MemcacheConfig(
        values, meta_service, dram_bytes, _parse_size(values[_MAX_DRAM]), tuple(notes)
    )


def _check(key: str, value: str) -> None:
    if not re.fullmatch(r"(ock\.mmc|ubsio)\.[\w.]+", key):
        raise ValueError(f"unknown key{_suggestion(key)}")
    if not value.isprintable():
        raise ValueError("expected one line of text")
    if key == _PROTOCOL and value not in (known := _HOST_PROTOCOLS + _DEVICE_PROTOCOLS):
        raise ValueError(f"there is no protocol {value!r}; use one of {', '.join(known)}")
    if key in (_DRAM, _MAX_DRAM, *_HBM):
        _parse_size(value)
    if key == _META:
        _parse_endpoint(value)
    if key == _TIMEOUT and not (value.isdecimal() and int(value)):
        raise ValueError("expected a whole number of seconds, at least 1")


def _suggestion(unknown_key: str) -> str:
    """Return " (did you mean KEY?)" with the known key that is closest to `unknown_key`, or "" if
    none is close. Keys are compared without their common prefixes, which would make them all look
    alike.
    """
    by_short_name = {_short_name(key): key for key in sorted(KEYS)}
    near = difflib.get_close_matches(_short_name(unknown_key), by_short_name, n=1, cutoff=0.75)
    if not near:
        return ""
    known = by_short_name[near[0]] if unknown_key.startswith(_ALL) else near[0]
    return f" (did you mean {known}?)"


def _short_name(key: str) -> str:
    return key.removeprefix(_LOCAL).removeprefix(_ALL)


def _from_url(url: str) -> Iterator[tuple[str, str]]:
    scheme, _, rest = url.partition("://")
    if scheme.lower() != "memcache":
        raise SettingsError("expected memcache or memcache://HOST:PORT")
    meta_service, _, query = rest.partition("?")
    yield _META, f"tcp://{meta_service.removesuffix('/')}"
    for name, value in parse_qsl(query, keep_blank_values=True):
        yield next((key for key in (_ALL + name, _LOCAL + name) if key in KEYS), name), value


def _from_file(path: Path) -> Iterator[tuple[str, str]]:
    data = read_file(path, FILE)
    try:
        lines = data.decode("utf-8-sig").splitlines()
    except ValueError:
        raise SettingsError(f"{FILE}: {path} is not text in UTF-8") from None
    for number, line in enumerate(map(str.strip, lines), 1):
        if line and not line.startswith(("#", ";")):
            key, equals, value = line.partition("=")
            if not equals:
                raise SettingsError(f"{FILE}: line {number} of {path} is not `key = value`")
            yield key.strip(), re.sub(r"\s#.*", "", value).strip()


def _parse_size(value: str) -> int:
    match = re.fullmatch(r"([0-9]+(?:\.[0-9]+)?) *([kmgt]?)b?", value.lower())
    if not match:
        raise ValueError("expected a size such as 200MB or 2.5GB, in powers of 1024")
    return int(Decimal(match[1]) * 1024 ** " kmgt".index(match[2] or " "))


def _parse_endpoint(url: str) -> SplitResult:
    try:
        parts = urlsplit(url)
        if url == f"tcp://{parts.netloc}" and parts.hostname and parts.port and "@" not in url:
            return parts
    except ValueError:
        pass
    raise ValueError("expected tcp://HOST:PORT")
