"""Calling a real node's admin API."""

import json
import subprocess

import pytest

from ascend_store.client import AdminError, Client
from tests.support.nodes import eventually

SERVICE = "ascend_store.v1.AdminService"


def admin_status(nodes):
    """The node's status, once its API listens."""
    return eventually(lambda: (s := nodes.status()).get("admin_state") == "up" and s, 60)


def client(nodes):
    """Of the node that runs now. Make another after a restart."""
    return Client(admin_status(nodes)["admin_address"])


def refused(code, call, *args, **kwargs):
    """What the refusal says."""
    with pytest.raises(AdminError) as caught:
        call(*args, **kwargs)
    assert caught.value.code == code, caught.value
    return str(caught.value)


def grpcurl(*args, request=None):
    data = [] if request is None else ["-d", "@"]
    command = ["grpcurl", *data, *map(str, args)]
    return subprocess.run(command, input=json.dumps(request), capture_output=True, text=True)


def logging_to(path):
    """A prefix for `Nodes`, whose log then goes to this file."""
    return ["sh", "-c", 'exec "$@" 2>> "$0"', path]
