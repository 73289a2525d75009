"""The real scheduler, workers, clients and nodes, on a simulated machine that a seed decides."""
