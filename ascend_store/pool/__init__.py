"""The engine's side of the pool: how to find a node and talk to it."""
