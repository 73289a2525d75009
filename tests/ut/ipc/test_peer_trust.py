"""Clients trust another user's listener only where no untrusted user could have put it."""

import os
import socket
import subprocess
import sys
from contextlib import ExitStack

import pytest

from ascend_store.client import AdminError
from ascend_store.client import Client as Admin
from ascend_store.core.errors import SettingsError, StoreError
from ascend_store.core.reasons import PoolError, Reason
from ascend_store.ipc import peer_trust, socket_dir
from ascend_store.ipc.peer_trust import UntrustedListenerError
from ascend_store.pool_client import node_control
from ascend_store.rules import rule_file
from ascend_store.rules.store import invalidation
from ascend_store.settings import Settings
from ascend_store.storage import disk
from ascend_store.utils import private_files
from tests.support.clients import Client
from tests.support.nodes import Nodes
from tests.support.users import acting_as, make_folder, needs_root, visible_folder

pytestmark = needs_root

NODE, ENGINE, USERS = 10001, 2000, 100


@pytest.fixture
def host():
    """Provide a root folder with `tmp` (open to all, sticky), `open` (open to all) and `srv`.

    Only root can write to `srv`.
    """
    with visible_folder() as root:
        for name, mode in (("tmp", 0o1777), ("open", 0o777), ("srv", 0o755)):
            make_folder(root / name, mode)
        yield root


@pytest.fixture
def listen():
    with ExitStack() as stack:

        def listen(place, uid, gid=None, name=socket_dir.SOCKET):
            listener = stack.enter_context(socket.socket(socket.AF_UNIX))
            with acting_as(uid, gid):
                listener.bind(str(place / name))
                listener.listen(64)
            (place / name).chmod(0o777)
            return listener

        yield listen


def is_trusted(place):
    try:
        socket_dir.connect(place).close()
    except UntrustedListenerError:
        return False
    return True


@pytest.mark.parametrize(
    ("parent", "owner", "mode", "listener", "engine", "expected"),
    [
        pytest.param("tmp", ENGINE, 0o700, (ENGINE,), (ENGINE,), True, id="the same user"),
        pytest.param("open", 0, 0o777, (0,), (ENGINE,), True, id="root"),
        pytest.param("srv", NODE, 0o755, (NODE,), (ENGINE,), True, id="a folder that root gave"),
        pytest.param("srv", NODE, 0o750, (NODE,), (0,), True, id="the same, for a root engine"),
        pytest.param("srv", NODE, 0o777, (NODE,), (0,), True, id="the open folder's own owner"),
        pytest.param("srv", 0, 0o777, (NODE,), (ENGINE, ENGINE, [NODE]), True, id="a sidecar"),
        pytest.param("srv", 0, 0o1777, (NODE,), (ENGINE,), False, id="an open folder"),
        pytest.param("srv", 0, 0o1777, (NODE,), (0,), False, id="the same, refused by root"),
        pytest.param("tmp", NODE, 0o755, (NODE,), (ENGINE,), False, id="a name taken first"),
        pytest.param("open", NODE, 0o755, (NODE,), (ENGINE,), False, id="a replaced folder"),
        pytest.param("tmp", NODE, 0o755, (NODE, USERS), (ENGINE, USERS), False, id="group users"),
    ],
)
def test_a_listener_is_trusted_only_where_no_untrusted_user_could_have_put_it(
    host, listen, parent, owner, mode, listener, engine, expected
):
    place = make_folder(host / parent / "pool", mode, owner)
    listen(place, *listener)
    with acting_as(*engine):
        assert is_trusted(place) == expected


def test_a_sidecar_may_have_a_system_group(host, listen, monkeypatch):
    listen(volume := make_folder(host / "srv/volume", 0o777), NODE, USERS)
    with acting_as(ENGINE, groups=[USERS]):
        assert not is_trusted(volume)
        monkeypatch.setattr(peer_trust.mounts, "mount_points", lambda: {volume: "ext4"})
        assert is_trusted(volume)
    with acting_as(ENGINE):
        assert not is_trusted(volume)


def test_a_symlink_is_trusted_only_if_its_own_location_is(host, listen):
    listen(make_folder(host / "srv/home", 0o755, NODE), NODE)
    (host / "tmp/roots").symlink_to("../srv/home")
    with acting_as(NODE):
        (host / "tmp/theirs").symlink_to(host / "srv/home")
    (host / "srv/to-theirs").symlink_to(host / "tmp/theirs")
    with acting_as(ENGINE):
        assert is_trusted(host / "tmp/roots")
        assert not is_trusted(host / "tmp/theirs")
        assert not is_trusted(host / "srv/to-theirs")


def test_containers_without_user_ids_distinguish_a_node_from_an_untrusted_listener(host, listen):
    listen(given := make_folder(host / "srv/pool", 0o755, NODE), NODE)
    listen(taken := make_folder(host / "tmp/pool", 0o755, NODE), NODE)
    mounted = make_folder(host / "tmp/mounted", 0o755)
    script = (
        "import sys, pathlib\n"
        "from ascend_store.ipc import peer_trust, socket_dir\n"
        "for place in sys.argv[1:]:\n"
        "    try: socket_dir.connect(pathlib.Path(place)).close(); print('trusted')\n"
        "    except peer_trust.UntrustedListenerError: print('refused')\n"
    )
    # The last user is `nobody`, which is also how every user outside the namespace appears.
    for user in ("--map-root-user", "--map-user=65534"):
        # The test's own folder is in /tmp, so it is trusted only as a mount.
        mount = f'mount --rbind {host} {host} && mount --bind {given} {mounted} && exec "$@"'
        command = ["unshare", "--mount", "sh", "-c", mount, "sh", "unshare", "--user", user]
        command += [sys.executable, "-c", script, given, taken, mounted]
        assert subprocess.check_output(command).split() == [b"trusted", b"refused", b"trusted"]


def test_an_untrusted_listener_is_sent_nothing_and_costs_only_hits(host, listen, caplog):
    place = make_folder(host / "tmp/pool", 0o755, NODE)
    listener, key = listen(place, NODE), bytes(16)
    with Client(Nodes(place), autostart=True) as engine:
        assert engine.save([key]) == engine.load([key]) == Reason.NODE_UNTRUSTED
        with pytest.raises(PoolError) as caught:
            engine.find([key])
        assert caught.value.reason == Reason.NODE_UNTRUSTED
    assert f"user {NODE} listens there" in caplog.text and str(host / "tmp") in caplog.text
    with pytest.raises(StoreError, match=f"user {NODE} listens there"):
        node_control.status(place)
    listener.setblocking(False)
    for _ in range(4):
        with listener.accept()[0] as connection:
            assert connection.recv(1) == b""


def test_the_admin_client_refuses_an_untrusted_listener_and_a_path_that_any_user_could_take(
    host, listen
):
    listen(make_folder(host / "tmp/admin", 0o755, NODE), NODE, name="admin.sock")
    with pytest.raises(AdminError, match=f"user {NODE} listens there"):
        Admin(f"unix://{host}/tmp/admin/admin.sock")
    # A trusted node that runs as that user may name the socket.
    peer_trust.check_grpc_target(f"unix://{host}/tmp/admin/admin.sock", node_uid=NODE)
    with pytest.raises(AdminError, match="any user could"):
        Admin(f"unix://{host}/tmp/deleted/admin.sock")


@pytest.mark.parametrize("plant", ["a file", "a link", "a file that all may write"])
def test_rules_that_another_user_could_have_planted_are_not_read(host, plant, caplog):
    planted, content = host / "tmp/rules.v1", rule_file.encode([invalidation("ns", 7)])
    private_files.replace(planted, content)
    readers = Settings(admin_dir=planted.parent), Settings(disk=(planted.parent,))
    for settings in readers:
        assert rule_file.load(settings)
    if plant == "a link":
        planted.symlink_to(planted.rename(host / "srv/rules.v1"))
    elif plant == "a file":
        os.chown(planted, NODE, NODE)
    else:
        planted.chmod(0o666)
    for settings in readers:
        assert rule_file.load(settings) == []
    assert f"ignoring {planted}" in caplog.text


def test_root_serves_no_pages_from_a_folder_that_another_user_has_made(host):
    make_folder(make_folder(host / "tmp/disk", 0o755, NODE) / "v1", 0o700, NODE)
    with pytest.raises(SettingsError, match=f"belongs to user {NODE}"):
        disk.check(host / "tmp/disk")
