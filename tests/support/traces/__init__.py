"""Generated request traces, and helpers that replay them on a node."""
