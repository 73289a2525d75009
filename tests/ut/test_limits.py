"""Files and values beyond the limits of docs/reference/limits.md are refused at once, by name."""

from pathlib import Path

import pytest

from ascend_store import SettingsError
from ascend_store.admin.server import credentials
from ascend_store.cli import inputs
from ascend_store.features.capacity import model_size, trace_file
from ascend_store.settings import load_settings, parse_duration
from ascend_store_memcache import config as memcache
from ascend_store_mooncake import config as mooncake
from ascend_store_redis.url import parse_url
from ascend_store_yuanrong import config as yuanrong

READERS = {
    "settings": (lambda path: load_settings({"config": path}, {}), "1 MiB"),
    "mooncake": (lambda p: mooncake.read_config("mooncake", {"MOONCAKE_CONFIG_PATH": p}), "1 MiB"),
    "yuanrong": (lambda p: yuanrong.read_config("yuanrong", {"YR_CONFIG_PATH": p}), "1 MiB"),
    "memcache": (lambda path: memcache.read_config("memcache", {memcache.FILE: path}), "1 MiB"),
    "tokens": (lambda path: credentials.read_text(Path(path), "token file"), "1 MiB"),
    "password": (lambda path: parse_url(f"redis://127.0.0.1?password_file={path}"), "64 KiB"),
    "model": (model_size.load, "16 MiB"),
    "prompt": (lambda path: inputs.chat(f"@{path}"), "64 MiB"),
    "trace": (trace_file.read, "8,388,608 characters"),
}


@pytest.mark.parametrize("kind", READERS)
def test_a_huge_file_is_refused_without_being_read_to_its_end(tmp_path, kind):
    read, limit = READERS[kind]
    with (path := tmp_path / "huge").open("wb") as file:
        file.truncate(1 << 40)  # sparse
    with pytest.raises(SettingsError, match=f"huge.*{limit}"):
        read(str(path))
    path.unlink()


@pytest.mark.parametrize("kind", ["settings", "mooncake", "yuanrong", "model", "prompt", "trace"])
def test_deeply_nested_json_is_reported_as_a_bad_file(tmp_path, kind):
    start = "memory = " if kind == "settings" else '{"other": '
    (path := tmp_path / "deep").write_text(start + "[" * 500_000)
    with pytest.raises(SettingsError, match=r"deep|--messages"):
        READERS[kind][0](str(path))


@pytest.mark.parametrize("kind", ["mooncake", "yuanrong", "model"])
def test_json_with_a_comment_is_reported_as_invalid_json(tmp_path, kind):
    (path := tmp_path / "config").write_text("// mine\n{}")
    with pytest.raises(SettingsError, match=r"config is not JSON: .*line 1"):
        READERS[kind][0](str(path))


@pytest.mark.parametrize(("end", "cause"), [("x" * 4096, "at most 4,096"), ("\udcff", "UTF-8")])
def test_a_setting_that_cannot_be_passed_to_a_child_is_refused_and_not_echoed(end, cause):
    with pytest.raises(SettingsError, match=f"'backend' .*{cause}") as caught:
        load_settings({"backend": f"redis://:secret@127.0.0.1/{end}"}, {})
    assert "secret" not in str(caught.value)


def test_a_million_digits_do_not_take_quadratic_time():
    digits = "1" * 1_000_000 + "!"
    with pytest.raises(ValueError, match="expected a duration"):
        parse_duration(digits)
    with pytest.raises(SettingsError, match="expected a size"):
        mooncake.read_config(f"mooncake://127.0.0.1:1?global_segment_size={digits}", {})
