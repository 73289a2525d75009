"""A minimal engine for a Pod. `save SEED` and `load SEED` use the node of its environment."""

import hashlib
import sys
from types import SimpleNamespace

from ascend_store.settings import load_settings
from tests.support.clients import Client

if __name__ == "__main__":
    verb, seed = sys.argv[1:]
    keys = [hashlib.md5(f"{seed} {number}".encode()).digest() for number in range(8)]
    with Client(SimpleNamespace(settings=lambda **given: load_settings(given))) as client:
        if verb == "load" and "0" in client.tiers(keys):
            sys.exit("miss")
        sys.exit(getattr(client, verb)(keys))
