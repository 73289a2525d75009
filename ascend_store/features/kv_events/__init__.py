"""Events that tell routers which pages the pool has.

In the engine, `tracker.py` is the scheduler plugin that turns pages into KV events about blocks.
On the node, `eviction_notifier.py` tells those engines which pages have left. For routers that ask
the node itself, `event_log.py` keeps the latest events, and `handlers.py` streams them.
"""
