import json
import sys

import pytest

from ascend_store.core.errors import SettingsError
from ascend_store.settings import load_settings
from ascend_store.storage.tier_config import direct_driver
from ascend_store_yuanrong import YuanrongDriver

DOCUMENTED = {
    "worker_addr": "10.0.0.7:31501",
    "enable_remote_h2d": False,
    "remote_h2d_transport_backend": "HIXL",
    "enable_fabric_mem": False,
    "connect_timeout_ms": 9000,
    "request_timeout_ms": 700,
    "get_sub_timeout_ms": 0,
    "enable_dev_mem_pregister": False,
    "use_layerwise": False,
}


@pytest.fixture
def file(tmp_path):
    def write(text: str, encoding: str = "utf-8") -> dict[str, str]:
        (tmp_path / "yr.json").write_bytes(text.encode(encoding))
        return {"YR_CONFIG_PATH": str(tmp_path / "yr.json")}

    return write


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_each_key_of_vllm_ascends_file_is_honoured_or_has_a_note(file, encoding):
    text = json.dumps(DOCUMENTED, indent=2).replace("\n", "\r\n")
    driver = YuanrongDriver("Yuanrong", file(text, encoding))
    assert driver.config[:4] == (("10.0.0.7", 31501), 9000, 700, False)
    noted = {note.split("'")[1] for note in driver.notes}
    honoured = {"worker_addr", "enable_remote_h2d", "connect_timeout_ms", "request_timeout_ms"}
    assert noted == DOCUMENTED.keys() - honoured
    assert "yr" not in sys.modules


def test_a_url_takes_the_same_keys():
    url = "yuanrong://[fd00::7]:31501/?request_timeout_ms=300&enable_exclusive_connection=true"
    driver = YuanrongDriver(url, {})
    assert driver.config == (("fd00::7", 31501), 0, 300, True, ())
    assert driver.label == "yuanrong://[fd00::7]:31501"


def test_a_url_overrides_the_file_which_overrides_the_variables_and_the_ignored_value_is_named(
    file,
):
    env = {
        "DS_WORKER_ADDR": "old:1",
        "DS_ENABLE_EXCLUSIVE_CONNECTION": "1",
        "DS_ENABLE_REMOTE_H2D": "0",
    }
    assert YuanrongDriver("yuanrong", env).config == (("old", 1), 0, 0, True, ())
    both = env | file('{"worker_addr": "file:2"}')
    for address, worker, unused in (
        ("yuanrong", ("file", 2), env),
        ("yuanrong://u:3", ("u", 3), both),
    ):
        driver = YuanrongDriver(address, both)
        assert driver.config[:4] == (worker, 0, 0, False)
        assert {note.split()[0] for note in driver.notes} == unused.keys()


def test_remote_h2d_leaves_pages_going_through_the_node(file, monkeypatch):
    monkeypatch.setattr(YuanrongDriver, "library", "os")
    for address, env, name in [
        ("yuanrong://h:1?enable_remote_h2d=1", {}, "enable_remote_h2d"),
        ("yuanrong", file(json.dumps(DOCUMENTED | {"enable_remote_h2d": True})), "yr.json"),
        (
            "yuanrong",
            {"DS_WORKER_ADDR": "h:1", "DS_ENABLE_REMOTE_H2D": "1"},
            "DS_ENABLE_REMOTE_H2D",
        ),
    ]:
        notes = YuanrongDriver(address, env).notes
        assert any(name in note and "not needed: remote H2D" in note for note in notes)
        assert direct_driver(load_settings({"backend": address}), env) is None
        assert direct_driver(load_settings({"backend": address, "transfer": "direct"}), env)


@pytest.mark.parametrize(
    ("address", "cause"),
    [
        ("yuanrong", "needs YR_CONFIG_PATH"),
        ("yuanrong+tls://h:1", "expected yuanrong"),
        ("yuanrong://h", "HOST:PORT"),
        ("yuanrong://h:70000", "HOST:PORT"),
        ("yuanrong://h:1/path", "HOST:PORT"),
        ("yuanrong://user:secret@h:1", "HOST:PORT"),
        ("yuanrong://h:1?token=secret", "'token' in the URL is unknown"),
        ("yuanrong://h:1?worker_addr=g:2", "given twice"),
        ("yuanrong://h:1?connect_timeout_ms=-1", "connect_timeout_ms.*>= 0"),
        ("yuanrong://h:1?enable_fabric_mem=perhaps", "enable_fabric_mem.*bool"),
    ],
)
def test_a_bad_address_is_refused_with_its_cause_and_no_secret(address, cause):
    with pytest.raises(SettingsError, match=cause) as refusal:
        YuanrongDriver(address, {})
    assert "secret" not in str(refusal.value)


@pytest.mark.parametrize(
    ("text", "cause"),
    [("", "not JSON"), ("[]", "JSON object"), ("{}", "worker_addr"), ('{"worker_addr": 1}', "str")],
)
def test_a_bad_file_is_refused_with_its_cause(file, text, cause):
    with pytest.raises(SettingsError, match=cause):
        YuanrongDriver("yuanrong", file(text))


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(SettingsError, match=r"YR_CONFIG_PATH: cannot read .*absent"):
        YuanrongDriver("yuanrong", {"YR_CONFIG_PATH": str(tmp_path / "absent")})


def test_a_null_value_selects_the_default(file):
    nulls = dict.fromkeys(DOCUMENTED) | {"worker_addr": "w:1"}
    plain = YuanrongDriver("yuanrong://w:1", {}).config
    assert YuanrongDriver("yuanrong", file(json.dumps(nulls))).config == plain
