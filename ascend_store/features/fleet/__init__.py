"""Lets any node's admin API answer for all nodes that share a Redis, and share their rules.

`fleet.Fleet` implements `admin.nodes.Nodes` by sending calls over Redis pub/sub. `registry` keeps
the list of nodes and a replica of the rules in Redis. `membership` builds the rule that makes an
invalidation wait for a node.
"""
