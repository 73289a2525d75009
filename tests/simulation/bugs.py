"""Bugs to plant in the product, which show that the simulation can fail."""

import inspect
import textwrap
from collections.abc import Callable
from contextlib import contextmanager
from typing import NamedTuple

import pytest

from ascend_store.admin.rpcs import invalidation
from ascend_store.core import shard_format
from ascend_store.node.invalidation.epoch_records import EpochRecords
from ascend_store.node.invalidation.roster import Roster
from ascend_store.node.memory.leases import LeasedMemory
from ascend_store.node.tiers.tier_client import TierClient
from ascend_store.pool_client.connection import Connection
from ascend_store.scheduler.job_tracker import JobTracker
from ascend_store.worker.worker import Worker


class Bug(NamedTuple):
    function: Callable
    right: str
    wrong: str
    symptom: str
    """The kind of `Violation` that the bug causes."""
    story: str | None = None
    """The story of `invalidations.STORIES` that shows the bug, if random traffic does not."""
    first_seed: int = 0
    """The first seed to try, for a bug that few seeds show."""

    @contextmanager
    def planted(self):
        source = textwrap.dedent(inspect.getsource(self.function))
        assert source.count(self.right) == 1, f"{self.function} has changed: plant this bug anew"
        defined = {}
        exec(source.replace(self.right, self.wrong), self.function.__globals__, defined)
        (changed,) = defined.values()
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(self.function, "__code__", getattr(changed, "fget", changed).__code__)
            yield


BUGS = {
    "a save does not reference its blocks": Bug(
        JobTracker.save, "ids += group", "pass", "wrong bytes"
    ),
    "a save does not wait for the device": Bug(
        Worker._run, "wait_for_device()", "pass", "wrong bytes"
    ),
    "a cancelled save is committed": Bug(
        Worker._copy, "self._raise_if_cancelled(job)", "pass", "wrong bytes"
    ),
    "a write that has failed is committed": Bug(
        LeasedMemory.end, "lease.shards, commit", "lease.shards, True", "wrong bytes"
    ),
    "a checksum covers only the header": Bug(
        shard_format._header, "(payload, seed", '(b"", seed', "wrong bytes"
    ),
    "the memory of a failed get is reused at once": Bug(
        TierClient._finish_call,
        "child.after_exit.append if reply.tainted else ",
        "",
        "wrong bytes",
        first_seed=800,
    ),
    "a dead client keeps its leases": Bug(
        LeasedMemory.disconnect, "self.end(client, lease_id)", "pass", "leak"
    ),
    "a silent node is awaited for ever": Bug(Connection.check, "self.is_late", "False", "stuck"),
    "a new epoch ignores those of other nodes": Bug(
        invalidation._EpochSync._ask,
        "for rule in outcome.rules",
        "for rule in ()",
        "invalidated page",
        "a node that was never there invalidates",
    ),
    "an invalidation waits for no other node": Bug(
        Roster.unconfirmed,
        "entry_id not in pending.confirmed",
        "False",
        "invalidated page",
        "at random",
    ),
    "a node that is cut off serves for ever": Bug(
        Roster._membership_has_expired.fget,
        "return has_expired",
        "return False",
        "invalidated page",
        "a node is cut off",
    ),
    "a missing record counts as no invalidation": Bug(
        EpochRecords.valid_since,
        "if since_ms",
        "if False",
        "invalidated page",
        "every record is lost",
    ),
}
