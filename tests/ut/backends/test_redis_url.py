import pytest

from ascend_store.core.errors import SettingsError
from ascend_store_redis import RedisDriver
from ascend_store_redis.url import parse_url


@pytest.mark.parametrize(
    ("text", "label", "user", "password"),
    [
        ("redis://cache", "redis://cache:6379", None, None),
        (" VALKEY://cache:7000/\n", "valkey://cache:7000", None, None),
        ("redis://:hunter2@[::1]:7000/3", "redis://[::1]:7000/3", None, b"hunter2"),
        ("rediss://a%3Ab:h%2Fu%3F%ff@cache?db=2", "rediss://cache:6379/2", b"a:b", b"h/u?\xff"),
        ("redis://me:h@u:n#+@cache", "redis://cache:6379", b"me", b"h@u:n#+"),
        ("redis+cluster://:x@a,b:7001", "redis+cluster://a:6379,b:7001", None, b"x"),
        ("redis+unix://:x@/run/R%40.sock?db=1", "redis+unix:///run/R@.sock?db=1", None, b"x"),
    ],
)
def test_a_url_is_read_and_its_label_has_no_secret(text, label, user, password):
    url = parse_url(text)
    assert (url.label, url.username, url.password) == (label, user, password)
    assert "password" not in repr(url)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("redis", "expected redis://"),
        ("redis+sentinel://:hunter2@cache", "expected redis://"),
        ("redis://hunter2@cache", "expected redis://"),
        ("redis://me:1/hunter2@cache", "%2F"),
        ("redis://me:1?hunter2@cache", "%3F"),
        ("redis://me:hunter2", "HOST:PORT"),
        ("redis://", "HOST:PORT"),
        ("redis://cache:65536", "1 to 65535"),
        ("redis://cache:0", "1 to 65535"),
        ("redis://cache/hunter2", "must be a number"),
        ("redis://cache/1?db=2", "twice"),
        ("redis://cache?size=hunter2", "size must be from 1MiB"),
        ("redis://cache?size=64", "size must be from 1MiB"),
        ("redis://cache?db=1&db=2", "exactly one value"),
        ("redis://cache?password=hunter2", "no option 'password', only db"),
        ("rediss://cache?ssl_cert_reqs=none", "no option 'ssl_cert_reqs'"),
        ("redis://cache?ssl_ca_certs=ca.pem", "needs rediss://"),
        ("rediss://cache?ssl_ca_certs=/no/ca.pem", "no file /no/ca.pem"),
        (f"rediss://cache?ssl_ca_certs={__file__}", "cannot load"),
        (f"rediss://cache?ssl_certfile={__file__}", "cannot load"),
        (f"rediss://cache?ssl_keyfile={__file__}", "needs ssl_certfile"),
        ("redis://a,b", r"need redis\+cluster://"),
        ("redis+cluster://cache/1", "no database number"),
        ("redis+unix://run/redis.sock", "three slashes"),
    ],
)
def test_a_bad_url_is_refused_in_one_line_without_its_password(text, cause):
    with pytest.raises(SettingsError, match=cause) as error:
        RedisDriver(text, {})
    assert "hunter2" not in str(error.value) and "\n" not in str(error.value)


@pytest.mark.parametrize("form", [b"%s\n  \n", b"%s", b"%s\n", b"\xef\xbb\xbf%s\r\n\r\n"])
def test_a_password_from_a_file_needs_no_escapes(tmp_path, form):
    password = " p@ss/w?rd%2F#é ".encode()
    (tmp_path / "password").write_bytes(form % password)
    url = parse_url(f"rediss://me:@cache/2?password_file={tmp_path}/password")
    assert (url.username, url.password, url.db, url.tls_files) == (b"me", password, 2, {})


def test_a_bad_password_file_is_refused(tmp_path):
    path = tmp_path / "password"
    with pytest.raises(SettingsError, match="no file"):
        parse_url(f"redis://cache?password_file={path}")
    for content in (b"", b"\n", b"one\ntwo", "wide".encode("utf-16"), b"x" * 70_000):
        path.write_bytes(content)
        with pytest.raises(SettingsError, match="one line"):
            parse_url(f"redis://cache?password_file={path}")
    with pytest.raises(SettingsError, match="both"):
        parse_url(f"redis://:hunter2@cache?password_file={path}")


def test_servers_need_either_program_on_the_path(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(SettingsError, match="neither valkey-server nor redis-server"):
        RedisDriver.servers(tmp_path, "127.0.0.1", 1 << 20)
