import pytest

from tests.support.hosts import need_only_loopback

pytest.register_assert_rewrite("ascend_store.backend.conformance")


@pytest.fixture(scope="session", autouse=True)
def only_loopback():
    """Some of these libraries listen on every address, whatever they are told."""
    need_only_loopback()
