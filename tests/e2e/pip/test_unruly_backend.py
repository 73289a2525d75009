"""A backend from another package, at its worst, under a real node."""

import pytest

from ascend_store.core.reasons import Reason
from tests.clients import Client
from tests.e2e.pip.unruly_backend import install
from tests.nodes import eventually
from tests.ut.pages import chain


@pytest.mark.parametrize(
    ("how", "reason"),
    [
        ("FAILED", Reason.BACKEND_DOWN),
        ("OK", Reason.CORRUPT),
        ("hangs", Reason.BACKEND_DOWN),
        ("crashes", Reason.BACKEND_DOWN),
    ],
)
def test_w13_a_get_that_writes_late_harms_no_other_page(nodes, tmp_path, how, reason):
    nodes.serve("2MiB", install(tmp_path), backend=f"unruly://{tmp_path}", tier_timeout=1)
    keys, others = chain("a", 4), (chain(i, 20) for i in range(100_000))
    with Client(nodes) as client:
        client.save(keys)
        client.save(chain("flood", 40))
        nodes.settled()
        first = nodes.status()["backend"]["pid"]
        (tmp_path / "fault").write_text(how)
        assert client.load(keys) is reason
        (tmp_path / "fault").unlink()

        def is_over():
            # Every free byte of the memory is reused, and read back.
            client.save(pages := next(others))
            client.load_each(pages)
            backend = nodes.status()["backend"]
            return backend["pid"] not in (first, None) and not backend["retired_bytes"]

        eventually(is_over)
        eventually(lambda: client.load(keys) is None)
