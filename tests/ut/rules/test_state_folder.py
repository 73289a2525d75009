"""A node finds its own state folder again, and never one that is another node's."""

import os
import shutil
import threading
from contextlib import contextmanager

import pytest

from ascend_store.core.errors import SettingsError
from ascend_store.rules import state_folder
from ascend_store.rules.state_folder import HostIdentity
from ascend_store.settings import Settings
from ascend_store.utils import mounts
from tests.support.disks import fail
from tests.support.users import acting_as, make_folder, needs_root, visible_folder

A = HostIdentity("machine-a", "a", "boot-1")


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Provide a context manager that yields a node's state folder while that node "runs"."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(state_folder, "_LASTING_TEMPORARY_FOLDER", tmp_path / "var-tmp")
    monkeypatch.setattr(state_folder, "_PREDECESSOR_S", 0.0)

    @contextmanager
    def start(host=A, file_system="nfs4", in_container=False, **given):
        monkeypatch.setattr(state_folder, "this_host", lambda: host)
        monkeypatch.setattr(state_folder, "_is_in_container", lambda: in_container)
        monkeypatch.setattr(mounts, "file_system_type", lambda _: file_system)
        settings = Settings(**{"dir": tmp_path / "pool", "admin_dir": tmp_path / "admin"} | given)
        state_folder.check(settings)
        state = state_folder.claim(settings)
        try:
            yield state
        finally:
            state.release()

    return start


def node_id(start, *args, **kwargs):
    with start(*args, **kwargs) as state:
        return state.node_id


@pytest.mark.parametrize(
    ("later", "file_system", "in_container", "is_same"),
    [
        pytest.param(HostIdentity("machine-a", "a", "boot-2"), "nfs4", False, True, id="a reboot"),
        pytest.param(
            HostIdentity("machine-a", "b", "boot-2"), "ext4", False, True, id="a renamed host"
        ),
        pytest.param(
            HostIdentity("machine-a", "b", "boot-1"), "nfs4", True, True, id="a new container"
        ),
        pytest.param(
            HostIdentity("machine-b", "a", "boot-2"), "nfs4", False, False, id="a namesake"
        ),
        pytest.param(
            HostIdentity("machine-b", "b", "boot-2"), "nfs4", True, False, id="another host"
        ),
        pytest.param(
            HostIdentity("machine-a", "b", "boot-2"), "nfs4", False, False, id="a cloned host"
        ),
    ],
)
def test_a_later_node_reuses_the_state_folder_only_if_it_is_the_same_node(
    start, later, file_system, in_container, is_same
):
    first = node_id(start, A, file_system, in_container)
    assert (node_id(start, later, file_system, in_container) == first) == is_same
    assert node_id(start, A, file_system, in_container) == first


def test_similar_containers_each_get_their_own_state_folder_and_find_it_again(start):
    on_one, on_two = (HostIdentity("", "first", boot_id) for boot_id in ("boot-1", "boot-2"))
    with start(on_one, in_container=True) as one, start(on_two, in_container=True) as two:
        assert one.node_id != two.node_id and one.path != two.path
        assert one.path.stat().st_mode & 0o077 == 0
    assert node_id(start, HostIdentity("", "second", "boot-2"), in_container=True) == two.node_id
    assert node_id(start, HostIdentity("", "third", "boot-1"), in_container=True) == one.node_id


def test_each_node_of_a_host_has_its_own_state_folder(start, tmp_path):
    assert node_id(start) != node_id(start, dir=tmp_path / "second")


def test_a_named_folder_takes_one_node_and_is_out_of_the_engines_reach(start, tmp_path):
    with start(state_dir=tmp_path / "s") as state, pytest.raises(SettingsError, match="is using"):
        node_id(start, state_dir=tmp_path / "s", dir=tmp_path / "second")
    assert node_id(start, HostIdentity("b", "b", "b"), state_dir=tmp_path / "s") == state.node_id
    with pytest.raises(SettingsError, match="which engines mount"):
        node_id(start, state_dir=tmp_path / "pool/state")


def test_a_deleted_folder_is_restored_with_the_same_id(start, tmp_path):
    with start() as state:
        shutil.rmtree(tmp_path / "home")
        assert state.acquire()
        assert node_id(start) != state.node_id  # It is locked again.
    with start() as again, start() as other:
        assert state.node_id in (again.node_id, other.node_id)


def test_a_stalled_drive_does_not_block_the_start(start, tmp_path, monkeypatch, caplog):
    stalled, has_ended = tmp_path / "stalled", threading.Event()

    def stall(path, *_):
        if str(path).startswith(str(stalled)):
            assert threading.current_thread() is not threading.main_thread()
            has_ended.wait()

    for call in ("stat", "lstat", "listdir", "scandir"):
        fail(monkeypatch, call, 0, stall)
    given = {"disk": (stalled, tmp_path / "well"), "tier_timeout": 0.2}
    try:
        with start(**given) as state:
            assert state.path.parent == tmp_path / "home/ascend-store"
            assert not state_folder.left_behind(Settings(dir=tmp_path / "pool", **given), state)
    finally:
        has_ended.set()
    assert f"{stalled} does not answer" in caplog.text


@needs_root
def test_without_a_home_the_state_folder_falls_back_to_the_disk_var_tmp_or_the_socket_folder(
    start, monkeypatch, caplog
):
    monkeypatch.delenv("XDG_STATE_HOME")
    with visible_folder() as root:
        monkeypatch.setenv("HOME", str(make_folder(root / "home", 0o555, 2000)))
        monkeypatch.setattr(state_folder, "_LASTING_TEMPORARY_FOLDER", root / "var-tmp")
        tmp = make_folder(root / "tmp", 0o1777)

        def place(name, **given):
            given |= {"dir": tmp / name, "admin_dir": tmp / "admin"}
            with acting_as(2000), start(**given) as state:
                return state.path

        assert place("a", disk=(tmp / "disk",)).parent == tmp / "disk/state"
        assert not caplog.text
        assert place("b") == tmp / "admin/state" and "state_dir" in caplog.text
        make_folder(root / "var-tmp", 0o1777)
        lasting = place("c")
        assert lasting.parent == root / "var-tmp/ascend-store-2000-state"
        (root / "home").chmod(0o700)
        assert place("c") == lasting  # Its rules are there.
        assert place("d").parent == root / "home/.local/state/ascend-store"
        os.chown(lasting.parent, 3000, 3000)  # as if an untrusted user had made it
        assert place("c") != lasting
