"""Request hints, with which a client asks to keep its pages, or says that a conversation is over.

In the engine, `request_hints.py` parses a hint, and is the scheduler plugin that sends it to the
node. On the node, `node_hints.py` applies it, and `shared_prefixes.py` records which part of a
prompt other conversations use too. The rule for "do not store" is in `protocol/no_store.py`.
"""
