"""Thin adapters, and the only code that imports an engine."""
