"""Test trace recording and hit-rate estimates on a real node."""

import gzip
import json
import urllib.request
from contextlib import closing

import pytest

from ascend_store.client import pb
from ascend_store.pool_client.connection import Connection
from ascend_store.protocol import wire
from tests.support.admin import admin_status, client, refused
from tests.support.cli import Cli
from tests.support.traces import traffic
from tests.support.traces.estimates import description, play_to, rates, renumbered


def test_a_recording_simulates_as_the_node_ran_and_the_estimates_show(nodes, tmp_path):
    nodes.serve("1MiB", metrics="127.0.0.1:0")
    cli, file = Cli(nodes.dir), tmp_path / "trace.jsonl.gz"
    requests = traffic.trace(traffic.conversations(gap=20), 600)
    requests[7] = requests[7]._replace(output_ids=traffic.fresh(2))
    requests = renumbered(requests)
    with cli.recording(file):
        tally, status = play_to(nodes, requests)
    assert cli.ended == (0, {"file": str(file), "requests": 600, "lost_steps": 0, "error": ""}, "")

    lines = [json.loads(line) for line in gzip.decompress(file.read_bytes()).splitlines()]
    assert [line["input_length"] for line in lines] == [each.input_length for each in requests]
    assert [i for i, line in enumerate(lines) if line["output_length"]] == [7]
    ids = list(
        dict.fromkeys(i for each in lines for i in each["hash_ids"] + each.get("output_ids", []))
    )
    assert ids == list(range(len(ids)))
    (row,) = cli.json("simulate", file, "--memory", "1MiB", "--policy", "learned")
    assert row["hit_ratio"] == pytest.approx(tally.hit_ratio)
    assert "--force" in cli.error("record", file, status=2)

    estimates = rates(status)
    assert estimates[0.5] < estimates[2] and estimates[1] == pytest.approx(
        tally.hit_ratio, abs=0.02
    )
    with client(nodes) as api:
        sizes = api.status().nodes[0].estimates.sizes
    assert {size.memory_factor: size.hit_rate for size in sizes} == estimates
    assert f"{estimates[2]:.0%} with 2 MiB" in cli.text("status")
    assert f"{estimates[0]:.0%} unlimited" in cli.text("top", "--count", 1)
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://{admin_status(nodes)['metrics_address']}/metrics") as response:
        name = 'ascend_store_estimate_tokens_hit_total{memory="4x"} '
        (line,) = (each for each in response.read().decode().splitlines() if each.startswith(name))
    assert float(line.removeprefix(name)) == sizes[3].tokens_hit > 0


def test_a_trace_reader_is_notified_of_the_records_that_it_lost(nodes):
    nodes.serve("1MiB", eviction="lru")
    with client(nodes) as api, closing(Connection(nodes.dir, timeout_s=60)) as engine:
        start = api.call(pb.TraceRequestsRequest())
        engine.channel.send(description())
        for number in range(12):  # 48 MiB of keys
            keys = bytes([number + 1]) * (16 * wire.MAX_KEYS)
            engine.call(
                wire.LookupRequest(
                    prefix=keys, keys_per_page=4096, checkpoints=b"", request_id=str(number)
                )
            )
        batch = api.call(pb.TraceRequestsRequest(stream_id=start.stream_id))
        assert batch.lost_steps == 5 and [step.request for step in batch.steps] == [*range(5, 12)]
        stale = pb.TraceRequestsRequest(stream_id="another")
        assert "has restarted" in refused("FAILED_PRECONDITION", api.call, stale)
