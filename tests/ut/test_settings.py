import os
import subprocess
import sys
from pathlib import Path

import pytest

from ascend_store import SettingsError
from ascend_store.settings import load_settings


def load(given=None, **env):
    return load_settings(
        given or {}, {f"ASCEND_STORE_{name}": value for name, value in env.items()}
    )


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("64GiB", 64 << 30),
        ("64 GB", 64 * 10**9),
        ("1.5t", 15 * 10**11),
        ("512Mi", 512 << 20),
        (" .5 gib ", 512 << 20),
        ("2\N{NO-BREAK SPACE}GB", 2 * 10**9),
        (1 << 30, 1 << 30),
        (2e9, 2 * 10**9),
    ],
)
def test_sizes_are_parsed_in_their_usual_spellings(text, size):
    assert load({"memory": text}).memory == size


@pytest.mark.parametrize(
    ("text", "value"), [("false", False), ("No", False), (0, False), ("on", True), (True, True)]
)
def test_booleans_are_parsed_in_their_usual_spellings(text, value):
    assert load({"autostart": text}).autostart is value


@pytest.mark.parametrize(
    ("text", "seconds"), [("250ms", 0.25), (2, 2), ("15m", 900), ("1.5 h", 5400)]
)
def test_durations_are_parsed_with_their_units(text, seconds):
    assert load({"idle_exit": text}).idle_exit == seconds


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("memory", "lots"),
        ("memory", "64"),
        ("memory", "-1GiB"),
        ("memory", "1,5GB"),
        ("memory", "9" * 5000),
        ("memory", True),
        ("autostart", "maybe"),
        ("lookup_timeout", 0),
        ("lookup_timeout", "nan"),
        ("copy_threads", 2.5),
        ("cache_prefix", ["a"]),
        ("dir", ""),
        ("on_load_failure", "retry"),
        ("transfer", "rdma"),
    ],
)
def test_a_bad_value_gives_one_line_that_names_the_setting(name, value):
    with pytest.raises(SettingsError, match=rf"^setting '{name}' is .*: expected [^\n]*$"):
        load({name: value})


def test_a_bad_variable_is_named_as_a_variable():
    with pytest.raises(SettingsError, match="ASCEND_STORE_MEMORY is 'x'"):
        load(MEMORY="x")


def test_an_unknown_key_suggests_the_nearest():
    with pytest.raises(
        SettingsError, match=r"unknown setting 'auto_start': did you mean 'autostart'\?"
    ):
        load({"auto_start": False})


def test_an_unknown_variable_warns_unless_kubernetes_set_it(caplog):
    load(SERVICE_HOST="h", SERVICE_PORT_GRPC="1", PORT="tcp://h:1", ADMIN_PORT_9090_TCP_ADDR="h")
    assert not caplog.text
    load(MEMORI="1GiB")
    assert "ASCEND_STORE_MEMORI: did you mean ASCEND_STORE_MEMORY?" in caplog.text


def test_a_key_overrides_a_variable_which_overrides_the_file(tmp_path):
    file = tmp_path / "pool.toml"
    text = 'memory = "1GiB"\r\ncopy_threads = 1\r\ncache_prefix = "équipe"\r\n'
    file.write_bytes(text.encode("utf-8-sig"))  # as Notepad saves it
    settings = load({"memory": "3GiB"}, CONFIG=str(file), MEMORY="2GiB", COPY_THREADS="2")
    assert (settings.memory, settings.copy_threads, settings.cache_prefix) == (3 << 30, 2, "équipe")


@pytest.mark.parametrize(
    ("content", "error"),
    [
        (None, "cannot read"),
        ("memory = 64GiB", "not TOML .*line 1"),
        ("memroy = 1", "'memroy' in .*pool.toml"),
    ],
)
def test_a_bad_file_is_named(tmp_path, content, error):
    if content:
        (tmp_path / "pool.toml").write_text(content)
    with pytest.raises(SettingsError, match=error):
        load({"config": tmp_path / "pool.toml"})


@pytest.mark.parametrize("zero", [0, "0", "0GiB", "0.0 MB"])
def test_backend_memory_accepts_zero_in_any_unit(zero):
    assert load_settings({"backend_memory": zero}, env={}).backend_memory == 0


def test_settings_load_where_nothing_can_be_written(monkeypatch, tmp_path):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(os, "access", lambda *_: False)
    assert str(load().dir.parent) == "/tmp"


def test_the_default_folder_stays_where_it_is_while_no_byte_can_be_written(tmp_path):
    program = "from ascend_store.settings import default_dir; print(default_dir().parent)"
    command = ["sh", "-c", 'ulimit -f 0 && exec "$@"', "sh", sys.executable, "-B", "-c", program]
    output = subprocess.check_output(command, env=os.environ | {"TMPDIR": str(tmp_path)}, text=True)
    assert output == f"{tmp_path}\n"


@pytest.mark.parametrize("name", ["/a,/b", "/a:/b", "/a b;c", "[kv]", "/mnt/['a']", '/["a"]'])
def test_one_disk_folder_may_have_any_characters_in_its_name(name):
    for settings in (
        load_settings({"disk": name}, {}),
        load_settings({}, {"ASCEND_STORE_DISK": name}),
    ):
        assert settings.disk == (Path(name).absolute(),)


def test_several_disk_folders_are_a_list_in_every_source(tmp_path):
    listed = '["/a", "/b,c"]'
    (config := tmp_path / "config.toml").write_text(f"disk = {listed}\ndisk_size = '1GiB'")
    for given, env in [
        ({"config": config}, {}),
        ({"disk": ["/a", Path("/b,c")], "disk_size": "1GiB"}, {"ASCEND_STORE_DISK": "/other"}),
        ({}, {"ASCEND_STORE_DISK": listed, "ASCEND_STORE_DISK_SIZE": "1GiB"}),
    ]:
        settings = load_settings(given, env)
        assert settings.disk == (Path("/a"), Path("/b,c"))
        assert settings.disk_capacity_bytes == 2 << 30
        assert load_settings(settings.as_given(), {}) == settings


@pytest.mark.parametrize(
    ("given", "env", "error"),
    [
        ({"disk": ["/a", ""]}, {}, "expected a path"),
        ({"disk": [["/a"]]}, {}, "expected text"),
        ({"disk": ["/a", "/\udcff"]}, {}, "expected UTF-8"),
        ({}, {"ASCEND_STORE_DISK": '["/a", /b]'}, "ASCEND_STORE_DISK is not a JSON list"),
    ],
)
def test_a_bad_list_of_disk_folders_is_refused(given, env, error):
    with pytest.raises(SettingsError, match=error):
        load_settings(given, env)
