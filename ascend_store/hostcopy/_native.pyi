def copy(targets: int, sources: int, sizes: int, count: int, max_threads: int, /) -> None:
    """The first three are the addresses of int64 arrays of `count` entries."""
