"""Pins, with which an operator exempts a prompt's pages from eviction on every node, for a TTL.

`handlers` turns a `Pin` or `Unpin` request into a rule, which the admin process replicates. On each
node, `manager` then puts the keys of the prompt's pages into the retention table
(`node/memory/retention.py`), and fetches those pages that are only in a lower tier.
"""
