"""What pages are, how they are named, and when they make a hit. No I/O, torch or engine.

specs.py           a model's cache as groups of layers, and the page size that follows
namespace.py       which engines may share pages
block_hashing.py   the engines' block hashes, for callers that have only tokens
keys.py            block hashes to page keys, lookup requests and runs of pages
lookup.py          a lookup's request and result
hit_rule.py        from stored pages to a hit, and from a hit to its pages
pages.py           pages as a node sees them: keys, shard sizes, owner and tier
layouts.py         how one rank holds its part of the cache
shard_map.py       which shards a page has, and which rank copies each
shard_format.py    a shard's name and header on a disk or in a backend
jobs.py            the loads and saves that a scheduler gives its workers
backend.py         the interface that a backend implements
reasons.py         the named reasons for each miss, drop and failure
errors.py, math.py
"""
