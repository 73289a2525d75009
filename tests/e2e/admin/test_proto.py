"""Test the admin API's proto, its generated code, and the oldest libraries that it supports."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from ascend_store import Client
from tests.support.admin import admin_status
from tests.support.nodes import Nodes

ROOT = Path(__file__).parents[3]
OLDEST = "with-oldest-grpc"
ON_THE_OLDEST = """
import sys, google.protobuf, grpc
from ascend_store import Client
with Client(dir=sys.argv[1]) as client:
    client.set_quota("old", 1 << 20)
    print(google.protobuf.__version__, grpc.__version__, client.status().nodes[0].pid)
"""


def buf(*args):
    return subprocess.run(["buf", *args], cwd=ROOT, capture_output=True, text=True)


def test_the_proto_is_clean_and_breaks_no_client(tmp_path):
    against = ("--against", "proto/baseline.binpb")
    for result in (buf("lint", "proto"), buf("breaking", "proto", *against)):
        assert result.returncode == 0, result.stdout + result.stderr

    changed = shutil.copytree(ROOT / "proto", tmp_path / "proto") / "ascend_store/v1/admin.proto"
    changed.write_text(changed.read_text().replace("string answered_by", "bytes answered_by"))
    assert "answered_by" in buf("breaking", tmp_path / "proto", *against).stdout


def test_the_committed_code_is_what_the_proto_generates(tmp_path):
    env = os.environ | {"OUT_DIR": str(tmp_path), "PYTHON": sys.executable}
    subprocess.run([ROOT / "scripts/generate-proto.sh"], env=env, check=True)
    names = [path.relative_to(tmp_path) for path in tmp_path.glob("ascend_store/v1/*")]
    assert len(names) == 2 * len(list(ROOT.glob("proto/ascend_store/v1/*.proto")))
    for name in names:
        is_same = (tmp_path / name).read_text() == (ROOT / name).read_text()
        assert is_same, "run scripts/generate-proto.sh"


def test_a_node_and_a_client_run_on_protobuf_5_29(tmp_path):
    with Nodes(tmp_path, prefix=[OLDEST]) as nodes:
        nodes.serve()
        admin_status(nodes)
        command = [OLDEST, sys.executable, "-c", ON_THE_OLDEST, tmp_path]
        said = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
        assert said.split() == ["5.29.1", "1.71.0", str(nodes.process.pid)]
        with Client(dir=tmp_path) as client:
            assert [rule.name for rule in client.list_rules()] == ["quota/old"]
