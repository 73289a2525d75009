"""Settings for HIXL, the CANN library that moves the bytes of Mooncake's protocol `ascend`.

Mooncake passes HIXL the JSON object in `ASCEND_GLOBAL_RESOURCE_CONFIG`. If that object has a member
`store`, the store's transfer engine gets that member, and every other transfer engine in the
process gets the rest. So the store can use a different link and port than a P/D connector in the
same process.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ascend_store.core.errors import SettingsError

RESOURCE_CONFIG = "ASCEND_GLOBAL_RESOURCE_CONFIG"

_COMMUNICATION = "comm_resource_config"
_PROTOCOLS = f"{_COMMUNICATION}.protocol_desc"
_LISTEN_PORT = f"{_COMMUNICATION}.listen_port"
_DEFAULT_LISTEN_PORT = 16666
_STORE_PORT_OFFSET = 10000
"""The difference between the port of the store's transfer engine and the port of any other transfer
engine in the process, such as a P/D connector's.

With a fixed offset, processes that share an NPU and use distinct ports keep distinct ports.
"""
_DEFAULT_CONNECT_TIMEOUT_MS = 10000


@dataclass(frozen=True)
class HixlConfig:
    """The HIXL settings that the user's environment variables give."""

    given: Mapping[str, Any]
    """The user's `ASCEND_GLOBAL_RESOURCE_CONFIG`."""
    store: Mapping[str, Any]
    """The user's HIXL settings (`given`) that apply to Mooncake Store's transfer engine. The nested
    `comm_resource_config` object is flattened to dotted keys.
    """
    store_port: int
    """The port on the NPU's network card at which Mooncake Store's transfer engine listens."""
    has_host_to_host_link: bool
    """Whether the user's other variables already select a path that can move bytes between host
    buffers: RoCE, or relaying through the device. HCCS, the default link, cannot do so.
    """
    uses_host_nic: bool
    connect_timeout_s: float

    def for_a2_and_a3(self) -> str:
        """Return the value of `ASCEND_GLOBAL_RESOURCE_CONFIG` with which to start Mooncake Store on
        an Ascend A2 or A3. It is the user's value, with the store's own port and two changes for
        the store.

        HCCS, the default link between neighbouring NPUs, is left out, because it cannot move bytes
        from one host buffer to another. Unless the user has chosen another path that can, the store
        uses the NPU's RoCE card.

        All `fabric_memory` keys are dropped, because any such key makes Mooncake use fabric memory,
        which cannot hold the staging buffer.
        """
        store = {
            key: value for key, value in self.store.items() if not key.startswith("fabric_memory")
        }
        given = _as_list(store.pop(_PROTOCOLS, []))
        if given or not self.has_host_to_host_link:
            usable = [protocol for protocol in given if not protocol.startswith("hccs")]
            store[_PROTOCOLS] = usable or ["roce:device"]
        store[_LISTEN_PORT] = str(self.store_port)
        return json.dumps({**self.given, "store": store})


def read_hixl_config(env: Mapping[str, str]) -> HixlConfig:
    """Read HIXL's environment variables. Raise `SettingsError` if one is malformed."""
    given = _json_object(env, RESOURCE_CONFIG)
    if not isinstance(own := given.get("store", {}), dict):
        raise SettingsError(f"{RESOURCE_CONFIG}: store must be a JSON object")
    shared, own = _flatten(given), _flatten(own)
    store = own if "store" in given else shared
    protocols = _as_list(store.get(_PROTOCOLS, []))
    if not all(isinstance(protocol, str) for protocol in protocols):
        raise SettingsError(f'{RESOURCE_CONFIG}: {_PROTOCOLS} must be like ["roce:device"]')

    other_port = _port(shared.get(_LISTEN_PORT, _DEFAULT_LISTEN_PORT))
    if _LISTEN_PORT in own:
        store_port = _port(own[_LISTEN_PORT])
    elif other_port + _STORE_PORT_OFFSET <= 65535:
        store_port = other_port + _STORE_PORT_OFFSET
    else:
        store_port = other_port - _STORE_PORT_OFFSET

    endpoints = _as_list(_json_object(env, "ASCEND_LOCAL_COMM_RES").get("endpoint_list", []))
    protocols = protocols or [
        f"{endpoint.get('protocol')}:{endpoint.get('placement')}"
        for endpoint in endpoints
        if isinstance(endpoint, dict)
    ]
    timeout_ms = env.get("ASCEND_CONNECT_TIMEOUT", "").strip() or str(_DEFAULT_CONNECT_TIMEOUT_MS)
    if not timeout_ms.isdecimal():
        raise SettingsError("ASCEND_CONNECT_TIMEOUT must be a whole number of milliseconds")
    relays_through_device = env.get("ASCEND_BUFFER_POOL", "").strip() not in ("", "0:0")
    return HixlConfig(
        given=given,
        store=store,
        store_port=store_port,
        has_host_to_host_link=relays_through_device or env.get("HCCL_INTRA_ROCE_ENABLE") == "1",
        uses_host_nic="roce:host" in protocols,
        connect_timeout_s=int(timeout_ms) / 1000,
    )


def _json_object(env: Mapping[str, str], variable: str) -> dict[str, Any]:
    try:
        value = json.loads(env.get(variable, "").strip() or "{}")
    except (ValueError, RecursionError) as error:
        raise SettingsError(f"{variable} is not JSON: {error}") from None
    if not isinstance(value, dict):
        raise SettingsError(f"{variable} must be a JSON object")
    return value


def _flatten(config: Mapping[str, Any]) -> dict[str, Any]:
    """Convert a nested `comm_resource_config` to dotted keys, which every HIXL release reads."""
    flat = {key: value for key, value in config.items() if key != _COMMUNICATION}
    if not isinstance(nested := config.get(_COMMUNICATION, {}), dict):
        raise SettingsError(f"{RESOURCE_CONFIG}: {_COMMUNICATION} must be a JSON object")
    return {f"{_COMMUNICATION}.{key}": value for key, value in nested.items()} | flat


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _port(value: object) -> int:
    if not str(value).isdecimal() or not 0 < int(str(value)) <= 65535:
        raise SettingsError(f"{RESOURCE_CONFIG}: {_LISTEN_PORT} must be from 1 to 65535")
    return int(str(value))
