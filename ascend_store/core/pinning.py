"""Where pinned pieces of host memory meet."""

PIN_BYTES = 16 << 20
"""Memory that is pinned in pieces is cut at the addresses that are multiples of this.

A driver refuses one transfer that lies in two pieces. Transfers are cut at the same addresses, so
they need not know what is pinned, which changes while they run. The engine's own calls to the
driver wait while a piece is pinned, so it is small.
"""
