"""The generated reference pages agree with the code."""

import runpy
from pathlib import Path

from ascend_store.admin.server import metrics
from ascend_store.v1 import admin_pb2 as pb

SCRIPT = Path(__file__).parents[2] / "scripts" / "generate_reference.py"


def test_the_generated_pages_are_up_to_date():
    pages = runpy.run_path(str(SCRIPT))["generate"]()
    assert {page.stem for page in pages} == {"commands", "metrics", "reasons", "settings"}
    stale = [page.name for page, text in pages.items() if page.read_text("utf-8") != text]
    assert not stale, "run `make docs`"


def test_every_declared_metric_is_exported_once_with_its_declared_type():
    families = metrics.families(pb.NodeStatus(fleet={"state": "up"}), 0)
    declared = [(metrics.PREFIX + name, spec.kind) for name, spec in metrics.METRICS.items()]
    assert sorted((family.name, family.type) for family in families) == sorted(declared)
