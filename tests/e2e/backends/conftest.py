import pytest

from tests.support.hosts import need_only_loopback

pytest.register_assert_rewrite("ascend_store.backend.conformance")


@pytest.fixture(scope="session", autouse=True)
def only_loopback():
    """Leave only the loopback interface, since some of these libraries listen on every address."""
    need_only_loopback()
