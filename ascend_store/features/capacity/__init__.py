"""Capacity planning: what a pool of some size would make of a trace of requests."""
