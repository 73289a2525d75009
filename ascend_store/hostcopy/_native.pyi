_Places = tuple[int, int, int, int]

def copy(
    to: _Places, origin: _Places, sizes: int, num_rows: int, per_row: int, max_threads: int, /
) -> None:
    """An array is given as the address of its int64s."""
