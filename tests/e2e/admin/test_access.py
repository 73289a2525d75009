"""Test the admin API over TCP: TLS, tokens, certificates, roles and reloading."""

import itertools
import json
import os
import subprocess
from contextlib import closing

import pytest

from ascend_store.admin.server import access
from ascend_store.client import Client, pb
from ascend_store.core.errors import SettingsError
from ascend_store.settings import load_settings
from tests.support.admin import SERVICE, admin_status, grpcurl, logging_to, refused
from tests.support.cli import Cli
from tests.support.clients import Client as Engine
from tests.support.nodes import COMMAND, Nodes

QUOTA = {"quota": {"tenant": "t", "max_bytes": 1}}


@pytest.fixture(scope="module")
def pki(tmp_path_factory):
    """Provide a folder of NAME.crt and NAME.key files, issued by two certificate authorities."""
    folder = tmp_path_factory.mktemp("pki")

    def issue(name, subject, ca=None):
        command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
        command += f" -keyout {name}.key -out {name}.crt"
        if ca:
            command += f" -CA {ca}.crt -CAkey {ca}.key -addext basicConstraints=CA:FALSE"
            command += " -addext subjectAltName=IP:127.0.0.1"
        command = [*command.split(), "-subj", subject]
        subprocess.run(command, cwd=folder, check=True, capture_output=True)

    for ca in ("ca", "ca2"):
        issue(ca, f"/CN={ca}")
    issue("node", "/CN=node", "ca")
    issue("node2", "/CN=node", "ca2")
    issue("alice", "/O=ascend-store-admin/CN=alice", "ca")
    issue("router", "/CN=router,O=ascend-store-admin", "ca")  # one name, with a comma in it
    issue("carol", "/O=ascend-store-admin/CN=carol", "ca2")
    return folder


class Secret:
    """A folder whose files change atomically through symlinks, like a mounted Kubernetes Secret."""

    def __init__(self, folder):
        self.dir, self._versions, self._files = folder, itertools.count(), {}

    def put(self, **files):
        self._files |= {n: f if isinstance(f, bytes) else f.read_bytes() for n, f in files.items()}
        (version := self.dir / f"..{next(self._versions)}").mkdir(parents=True)
        for name, data in self._files.items():
            (version / name).write_bytes(data)
            if not (self.dir / name).is_symlink():
                (self.dir / name).symlink_to(f"..data/{name}")
        (self.dir / "..new").symlink_to(version.name)
        (self.dir / "..new").replace(self.dir / "..data")
        return {name: self.dir / name for name in self._files}


def call(address, request, **credentials):
    with Client(address, **credentials) as client:
        return client.call(request)


def test_tokens_authenticate_clients_over_tls(pki, tmp_path):
    secret, log = Secret(tmp_path / "secret"), tmp_path / "log"
    files = secret.put(
        admin_cert=pki / "node.crt",
        admin_key=pki / "node.key",
        admin_token_file=b"# on call\nalice: s3cret-a\nbob: s3cret-b\n",
        admin_read_token_file=b"s3cret-r",
    )
    with Nodes(tmp_path / "pool", logging_to(log)) as nodes:
        nodes.serve(admin=0, log_format="json", **files)
        address = admin_status(nodes)["admin_tcp_address"]
        assert address.startswith("127.0.0.1:")

        def curl(method, token=None, request=None, ca="ca"):
            header = ["-H", f"authorization: Bearer {token}"] if token else []
            result = grpcurl(
                "-cacert", pki / f"{ca}.crt", *header, address, method, request=request
            )
            return result.stderr if result.returncode else "OK"

        status, change = f"{SERVICE}/GetStatus", f"{SERVICE}/SetQuota"
        assert curl("grpc.health.v1.Health/Check") == "OK"
        assert "Unauthenticated" in curl(status)
        assert "Unauthenticated" in curl(f"{SERVICE}/WatchEvents")
        assert "Unauthenticated" in curl(status, "s3cret-wrong")
        assert curl(status, "s3cret-r") == "OK"
        assert curl(change, "s3cret-a", QUOTA) == "OK"
        refused("UNAVAILABLE", call, address, pb.GetStatusRequest(), token="s3cret-a")

        ca = pki / "ca.crt"
        with Client(address, ca=ca, token_file=files["admin_read_token_file"]) as reader:
            (rule,) = reader.list_rules()
            assert rule.author.startswith("admin token alice at 127.0.0.1:")
            changes = "Pin Unpin Prefetch Evict Invalidate SetQuota SetMaxAge SetMode Drain"
            for name in [*changes.split(), "ProbeTiers"]:
                refused("PERMISSION_DENIED", reader.call, getattr(pb, f"{name}Request")())

        secret.put(admin_token_file=b"bob: s3cret-b\ns3cret-c\n")
        assert "Unauthenticated" in curl(status, "s3cret-a")
        assert curl(change, "s3cret-c", QUOTA) == "OK"

        secret.put(admin_token_file=b"")
        assert "Unauthenticated" in curl(status, "s3cret-c")
        secret.put(admin_token_file=b"s3cret with spaces\ns3cret-c", admin_cert=pki / "node2.crt")
        # A bad token file does not undo a revocation.
        assert "Unauthenticated" in curl(status, "s3cret-b")
        assert curl(change, "s3cret-c", QUOTA) == "OK"
        secret.put(admin_key=pki / "node2.key")
        assert curl(status, "s3cret-c", ca="ca2") == "OK"
        said = refused("UNAVAILABLE", call, address, pb.GetStatusRequest(), ca=ca, token="s3cret-c")
        assert "Give the CA that signed it" in said

        assert "s3cret" not in log.read_text() + json.dumps(nodes.status())
        entries = [json.loads(line) for line in log.read_text().splitlines()]
    calls = {(e["call"], e["by"].partition(" at ")[0], e["outcome"]) for e in entries if "by" in e}
    assert calls >= {
        ("SetQuota", "admin token alice", "OK"),
        ("SetQuota", "admin token on line 2", "OK"),
        ("Drain", "read-only token on line 1", "PERMISSION_DENIED"),
        ("GetStatus", "an unauthenticated caller", "UNAUTHENTICATED"),
    }
    kept = [e["message"] for e in entries if "stay in use" in e["message"]]
    assert len(kept) == 1 and "admin_key" in kept[0]
    assert any("only well-formed tokens are accepted" in e["message"] for e in entries)


def test_client_certificates_authenticate_clients(pki, tmp_path):
    secret = Secret(tmp_path / "secret")
    files = secret.put(
        admin_cert=b"\xef\xbb\xbf" + (pki / "node.crt").read_bytes().replace(b"\n", b"\r\n"),
        admin_key=pki / "node.key",
        admin_client_ca=pki / "ca.crt",
        admin_token_file=b"s3cret",
    )
    with Nodes(tmp_path / "pool") as nodes:
        nodes.serve(admin="127.0.0.1:0", **files)
        address, ca = admin_status(nodes)["admin_tcp_address"], pki / "ca.crt"

        def shown(name):
            return {"ca": ca, "cert": pki / f"{name}.crt", "key": pki / f"{name}.key"}

        change, status = pb.SetQuotaRequest(**QUOTA), pb.GetStatusRequest()
        (rule,) = call(address, change, **shown("alice")).outcome.rules
        assert rule.author.startswith("certificate CN=alice,O=ascend-store-admin at ")
        flags = ["-cacert", ca, "-cert", pki / "router.crt", "-key", pki / "router.key"]
        assert grpcurl(*flags, address, f"{SERVICE}/GetStatus").returncode == 0
        options = (f"--{name}={path}" for name, path in shown("router").items())
        assert "certificate CN=alice" in Cli().text("rules", "--address", address, *options)
        refused("PERMISSION_DENIED", call, address, change, **shown("router"))
        assert call(address, change, token="s3cret", **shown("router")).outcome.nodes
        refused("UNAUTHENTICATED", call, address, status, token="wrong", **shown("alice"))
        refused("UNAVAILABLE", call, address, status, ca=ca, token="s3cret")
        refused("UNAVAILABLE", call, address, status, **shown("carol"))

        secret.put(admin_client_ca=b"")
        refused("UNAVAILABLE", call, address, status, **shown("carol"))
        assert call(address, status, **shown("alice")).nodes
        secret.put(admin_client_ca=pki / "ca2.crt")
        assert call(address, status, **shown("carol")).nodes
        refused("UNAVAILABLE", call, address, status, **shown("alice"))


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"cert": "alice.crt", "key": "router.key"}, "router.key does not match alice.crt"),
        ({"cert": "alice.crt"}, "key: give the private key of alice.crt"),
        ({"key": "alice.key"}, "needs its certificate"),
        ({"address": "https://127.0.0.1:1"}, "HOST:PORT"),
    ],
)
def test_a_clients_mistake_is_named_before_it_connects(pki, monkeypatch, given, cause):
    monkeypatch.chdir(pki)
    with pytest.raises(SettingsError, match=cause):
        Client(**{"address": "127.0.0.1:1"} | given)


def test_a_revoked_token_ends_its_stream(nodes, tmp_path):
    (tokens := tmp_path / "tokens").write_text("first")
    nodes.serve(admin="localhost:0", admin_read_token_file=tokens)
    with Client(admin_status(nodes)["admin_tcp_address"], token="first") as client:
        with closing(client.watch_events()) as stream, Engine(nodes) as engine:
            next(stream)
            tokens.write_text("other")
            assert engine.save([bytes(range(16))]) is None
            refused("UNAUTHENTICATED", next, stream)
        assert client.address.startswith("localhost:")


def test_a_certificate_without_an_address_is_refused_before_any_resource_is_acquired(tmp_path, pki):
    command = [*COMMAND, "serve", "--dir", tmp_path / "pool", "--admin-cert", pki / "node.crt"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == 2
    assert "admin_cert would have no effect" in result.stderr and "--admin " in result.stderr
    assert not (tmp_path / "pool").exists()


def test_an_unprotected_address_is_refused_before_any_resource_is_acquired(tmp_path):
    command = [*COMMAND, "serve", "--dir", tmp_path / "pool"]
    env = os.environ | {"ASCEND_STORE_ADMIN": "192.0.2.1:0"}  # no host has it, so it binds nothing
    result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)
    assert result.returncode == 2 and "--insecure" in result.stderr
    assert not (tmp_path / "pool").exists()


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ("admin=127.0.0.2:1", None),
        ("admin=[::1]:1", None),
        ("admin=0.0.0.0:1 insecure=true", None),
        ("admin=0.0.0.0:1 admin_cert=node.crt admin_key=node.key admin_token_file=token", None),
        ("admin=[::]:1 admin_cert=node.crt admin_key=node.key admin_client_ca=ca.crt", None),
        ("admin=0.0.0.0:1", "needs TLS .* and a token"),
        ("admin=localhost.example:1", "is not loopback"),
        ("admin=[::]:1 admin_token_file=token", r"needs TLS \(admin_cert and admin_key\), or"),
        ("admin=0.0.0.0:1 admin_cert=node.crt admin_key=node.key", "needs a token"),
        ("admin=1 admin_cert=node.crt", "both or neither"),
        ("admin=1 admin_client_ca=ca.crt", "needs admin_cert"),
        ("admin=1 admin_cert=node.key admin_key=node.key", "admin_cert: .* no certificate"),
        ("admin=1 admin_cert=node.crt admin_key=ca.key", "admin_key: .* mismatch"),
        ("admin=1 admin_cert=node.crt admin_key=token", "admin_key: .* PEM"),
        ("admin=1 admin_token_file=absent", "cannot read"),
        ("admin=1 admin_token_file=.", "not a plain file"),
        ("admin=1 admin_token_file=empty", "no token"),
        ("admin_cert=node.crt", "admin is not set, so admin_cert would have no effect"),
        ("admin_key=node.key", "so admin_key would have no effect"),
        ("admin_client_ca=ca.crt", "so admin_client_ca would have no effect"),
        ("admin_token_file=token", "so admin_token_file would have no effect"),
        ("admin_read_token_file=token", "so admin_read_token_file would have no effect"),
        ("admin_cert=node.crt admin_key=node.key", "so admin_cert, admin_key would have no effect"),
        ("admin_dir=pool/admin", "which engines mount"),
    ],
)
def test_a_node_accepts_only_valid_access_settings(pki, monkeypatch, given, cause):
    monkeypatch.chdir(pki)
    (pki / "token").write_text("s3cret")
    (pki / "empty").write_text("\n")
    given = dict(each.split("=") for each in given.split())
    settings = load_settings({"dir": "pool", "admin_dir": "admin"} | given)
    if cause is None:
        access.check(settings)
    else:
        with pytest.raises(SettingsError, match=cause):
            access.check(settings)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_token_file_is_parsed_the_same_in_any_encoding(tmp_path, encoding):
    (tokens := tmp_path / "tokens").write_bytes("Zoë K: a:b= \r\n\r\n".encode(encoding))
    guard = access.AccessControl(load_settings({"admin": 1, "admin_token_file": tokens}))
    assert guard.identify("bearer a:b=", None) == ("admin token Zoë K", True)
