"""The table of patches agrees with the integration's source."""

import ast

from ascend_store.engines.vllm import patches
from tests.support.paths import ROOT

FILES = [p for p in (ROOT / "ascend_store/engines/vllm").rglob("*.py") if p.name != "patches.py"]
NODES = [node for path in FILES for node in ast.walk(ast.parse(path.read_text()))]


def test_every_patch_in_the_table_is_applied_somewhere():
    strings = {node.value for node in NODES if isinstance(node, ast.Constant)}
    assert {patch.symbol for patch in patches.PATCHES} - strings == set()


def test_vllm_is_patched_only_through_the_patch_table():
    assert not [node for node in NODES if getattr(node, "id", "") in ("setattr", "wrap")]


def test_every_write_to_an_attribute_of_vllms_is_listed():
    ours, written = set(), set()
    for path in (ROOT / "ascend_store").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name):
                ours.add(node.target.id)
            elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
                if getattr(node.value, "id", "") == "self":
                    ours.add(node.attr)
                elif path in FILES:
                    written.add(node.attr)
    on_a_copy = {"kv_transfer_config"}
    assert written - ours - on_a_copy <= {patch.name for patch in patches.DIRECT_WRITES}
