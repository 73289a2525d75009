"""Test the chart in a cluster that has only IPv6."""

import pytest

from tests.support.helm.manifests import render, variables


@pytest.mark.parametrize(("listen_on", "host"), [("[::]", "::"), ("0.0.0.0", "0.0.0.0")])
def test_mooncakes_servers_use_the_clusters_ip_version(cluster, listen_on, host):
    found = render(cluster, {"node": {"listenOn": listen_on}, "backend": {"type": "mooncake"}})
    master, owner = (
        found["Deployment", f"pool-ascend-store-{role}"]["spec"]["template"]["spec"]["containers"][
            0
        ]
        for role in ("master", "owner")
    )
    assert {f"--rpc_address={host}", f"--metrics_host={host}"} <= set(master["args"])
    assert ("MC_USE_IPV6" in variables(owner)) == (host == "::")
