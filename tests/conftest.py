import os

import pytest

from ascend_store.node.feature_guard import FeatureGuard
from ascend_store.utils import logs
from tests.support import home
from tests.support.nodes import Nodes

pytest.register_assert_rewrite(
    "tests.support.backends", "tests.support.sglang", "tests.support.vllm"
)


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="Count a skipped test as a failure.")


def pytest_configure(config):
    config.addinivalue_line("markers", "accelerator: may be skipped on a host that has none")
    config.addinivalue_line("markers", "breaks_features: a node's features are meant to fail")
    for name in list(os.environ):
        if name.startswith("ASCEND_STORE_"):
            del os.environ[name]
    home.use_temporary_folders()


def _fail_if_skipped(report, node):
    needs_device = node.get_closest_marker("accelerator")
    if report.skipped and node.config.getoption("--no-skips") and not needs_device:
        report.outcome = "failed"
        report.longrepr = f"skipped under --no-skips: {report.longrepr[2]}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _fail_if_skipped((yield), item)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _fail_if_skipped((yield), collector)


@pytest.fixture(autouse=True)
def _nothing_is_hidden(request):
    """A node in this process raises its features' exceptions, and no earlier test mutes a log."""

    def reraise(_, error):
        raise error

    logs.rate_limit.reset()
    with pytest.MonkeyPatch.context() as patch:
        if not request.node.get_closest_marker("breaks_features"):
            patch.setattr(FeatureGuard, "fail", reraise)
        yield


@pytest.fixture
def nodes(tmp_path):
    """A folder for nodes, with none running in it yet."""
    with Nodes(tmp_path / "pool") as nodes:
        yield nodes


@pytest.fixture
def node(nodes):
    """The same, with a served node."""
    nodes.serve()
    return nodes
