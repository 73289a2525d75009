"""Builds the rule that makes a node a member of its fleet, so that invalidations wait for it.

`node/invalidation/membership.py` describes this membership.
"""

from ascend_store.node.invalidation.membership import LISTED_FOR_S
from ascend_store.rules.store import member_rule_name
from ascend_store.v1 import admin_pb2 as pb


def membership(node: str, has_disk: bool, now: float) -> pb.Rule:
    """Return the rule that makes `node` a member of its fleet, so that invalidations wait for it.
    The caller must timestamp the rule with `RuleStore.dated`.

    The rule of a node with a disk never expires, because the node's pages outlast its process.
    """
    rule = pb.Rule(name=member_rule_name(node), member=node)
    if not has_disk:
        rule.expire_time.FromSeconds(int(now + LISTED_FOR_S))
    return rule
