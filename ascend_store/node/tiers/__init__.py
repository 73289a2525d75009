"""The node's links to its disk and its backend, each through a child process.

Their libraries hang for a minute, hold the GIL, crash, and write into buffers after reporting
failure. A disk can stall a thread for good. Only a process can be ended in every such case.
"""
