_Places = tuple[int, int, int, int]
"""The addresses of `Places.bases`, `columns` and `offsets`, and the width of `bases`."""

def copy(
    targets: _Places, sources: _Places, sizes: int, num_rows: int, per_row: int, max_threads: int, /
) -> None:
    """Copy `per_row` pieces of each row. Every array is passed as the address of int64 data."""
