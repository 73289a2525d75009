"""Helpers that call a real node's admin API."""

import json
import subprocess

import pytest

from ascend_store.client import AdminError, Client
from tests.support.nodes import eventually

SERVICE = "ascend_store.v1.AdminService"


def admin_status(nodes):
    """Wait until the node's admin API listens, and return the node's status."""
    return eventually(lambda: (s := nodes.status()).get("admin_state") == "up" and s, 60)


def client(nodes):
    """Return an admin client of the running node. It is not valid after a restart."""
    return Client(admin_status(nodes)["admin_address"])


def refused(code, call, *args, **kwargs):
    """Check that a call fails with this gRPC code, and return the error's message."""
    with pytest.raises(AdminError) as caught:
        call(*args, **kwargs)
    assert caught.value.code == code, caught.value
    return str(caught.value)


def grpcurl(*args, request=None):
    data = [] if request is None else ["-d", "@"]
    command = ["grpcurl", *data, *map(str, args)]
    return subprocess.run(command, input=json.dumps(request), capture_output=True, text=True)


def logging_to(path):
    """Return a command prefix for `Nodes` that appends the node's log to a file."""
    return ["sh", "-c", 'exec "$@" 2>> "$0"', path]
