"""Test how a rank configures HIXL, the library under Mooncake's `ascend` protocol.

No library is loaded.
"""

import json
import os
from types import SimpleNamespace

import pytest

from ascend_store.backend import npu_series
from ascend_store.core.errors import SettingsError
from ascend_store_mooncake import MooncakeDriver

URL = "mooncake://master:50051?protocol=ascend"
CONFIG = "ASCEND_GLOBAL_RESOURCE_CONFIG"
LINK, PORT, QOS = (
    f"comm_resource_config.{name}" for name in ("protocol_desc", "listen_port", "qos")
)
A2, A3, ASCEND_950 = b"Ascend910B4-1", b"Ascend910_9382", b"Ascend950PR_9599"
ROCE = {LINK: ["roce:device"], PORT: "26666"}


@pytest.fixture
def start(monkeypatch):
    """Return a function that starts a rank on a chip and returns the config that HIXL saw."""

    def start(chip, config=None, **env):
        if config is not None:
            env[CONFIG] = json.dumps(config)
        monkeypatch.setattr(os, "environ", dict(env))
        cann = SimpleNamespace(aclrtGetSocName=lambda: chip)
        monkeypatch.setattr(npu_series.ctypes, "CDLL", {"libascendcl.so": cann}.get)
        monkeypatch.setattr(
            "ascend_store_mooncake.MooncakeBackend", lambda *_: os.environ.get(CONFIG, "null")
        )
        seen = MooncakeDriver(URL, env).connect_in_engine(2, 0, 0)
        assert os.environ.get(CONFIG) == env.get(CONFIG), "another connector would read this"
        return json.loads(seen)

    return start


@pytest.mark.parametrize("chip", [A2, A3])
def test_by_default_the_store_has_roce_and_a_port_of_its_own(start, chip):
    assert start(chip) == {"store": ROCE}


@pytest.mark.parametrize("config", [None, {LINK: ["uboe:device"]}])
def test_another_chip_keeps_the_users_config(start, config):
    assert start(ASCEND_950, config) == config


@pytest.mark.parametrize("env", [{"HCCL_INTRA_ROCE_ENABLE": "1"}, {"ASCEND_BUFFER_POOL": "4:8"}])
def test_a_configured_transport_that_supports_host_memory_is_kept(start, env):
    assert start(A2, **env) == {"store": {PORT: "26666"}}


@pytest.mark.parametrize(
    ("config", "store"),
    [
        ({LINK: "hccs:device", QOS: 3}, ROCE | {QOS: 3}),
        ({LINK: ["hccs:device", "roce:device"]}, ROCE),
        ({"fabric_memory.max_capacity": 32}, ROCE),
        ({PORT: "26666"}, ROCE | {PORT: "36666"}),
        ({PORT: 60000}, ROCE | {PORT: "50000"}),
        ({QOS: 1, "store": {"comm_resource_config": {"qos": 2}}}, ROCE | {QOS: 2}),
        ({"store": {LINK: ["roce:host"], PORT: 7}}, {LINK: ["roce:host"], PORT: "7"}),
    ],
)
def test_the_other_connectors_part_of_the_config_is_unchanged(start, config, store):
    assert start(A3, config) == config | {"store": store}


def test_the_link_setup_timeout_is_the_librarys_connect_timeout():
    assert MooncakeDriver(URL, {}).link_setup_s == 10
    assert MooncakeDriver(URL, {"ASCEND_CONNECT_TIMEOUT": "2500"}).link_setup_s == 2.5
    assert MooncakeDriver(URL.replace("ascend", "rdma"), {}).link_setup_s == 0


@pytest.mark.parametrize(
    ("protocol", "env", "uses_host_nic"),
    [
        ("tcp", {}, False),
        ("rdma", {}, True),
        ("ascend", {}, False),
        ("ascend", {CONFIG: json.dumps({LINK: "roce:host"})}, True),
        ("ascend", {CONFIG: json.dumps({LINK: "roce:host", "store": {}})}, False),
        (
            "ascend",
            {"ASCEND_LOCAL_COMM_RES": '{"endpoint_list":[{"protocol":"roce","placement":"host"}]}'},
            True,
        ),
    ],
)
def test_only_the_hosts_rdma_needs_ordinary_memory(protocol, env, uses_host_nic):
    assert MooncakeDriver(URL.replace("ascend", protocol), env).uses_host_nic is uses_host_nic


@pytest.mark.parametrize(
    ("variable", "value", "cause"),
    [
        (CONFIG, "{", "is not JSON"),
        (CONFIG, "[]", "JSON object"),
        (CONFIG, '{"store": 1}', "store must be"),
        (CONFIG, '{"comm_resource_config": 1}', "comm_resource_config must be"),
        (CONFIG, json.dumps({LINK: [1]}), "protocol_desc must be"),
        (CONFIG, json.dumps({PORT: 70000}), "1 to 65535"),
        ("ASCEND_LOCAL_COMM_RES", "1.3", "JSON object"),
        ("ASCEND_CONNECT_TIMEOUT", "10s", "milliseconds"),
    ],
)
def test_a_bad_variable_is_refused_by_name(variable, value, cause):
    with pytest.raises(SettingsError, match=f"{variable}.*{cause}"):
        MooncakeDriver(URL, {variable: value})
