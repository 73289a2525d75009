"""Send one prompt twice to the node in the given folder, as an engine, and print the hits."""

import sys
from pathlib import Path

from tests.support.nodes import Nodes
from tests.support.ranks import Engine, ModelLayer

if __name__ == "__main__":
    with Engine([ModelLayer()], [Nodes(Path(sys.argv[1]))]) as engine:
        print(engine.ask(257), engine.ask(257), *engine.misses())
