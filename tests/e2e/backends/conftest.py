import socket

import pytest

pytest.register_assert_rewrite("ascend_store.backend.conformance")


@pytest.fixture(scope="session", autouse=True)
def only_loopback():
    """Some of these libraries listen on every address, whatever they are told."""
    # A kernel with tunnel modules puts their idle devices in every new namespace.
    idle = {
        "erspan0",
        "gre0",
        "gretap0",
        "ip6_vti0",
        "ip6gre0",
        "ip6tnl0",
        "ip_vti0",
        "sit0",
        "tunl0",
    }
    if {name for _, name in socket.if_nameindex()} - idle != {"lo"}:
        pytest.exit(
            "these tests need a network namespace with only loopback: "
            "use `make test-backends`, or put scripts/only-loopback.sh before the command",
            returncode=pytest.ExitCode.USAGE_ERROR,
        )
