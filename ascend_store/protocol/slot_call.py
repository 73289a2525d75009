"""A call on the table of small records in a backend. `storage/slots.py` carries it out."""

from collections.abc import Callable, Sequence

import msgspec

SLOTS_PER_CALL = 128

Records = dict[int, bytes]
"""Records by slot number."""
OnRecords = Callable[[Records | None], None]
"""A callback that receives the records that a call has read, or None if the backend failed."""


class SlotCall(msgspec.Struct, frozen=True):
    """The operations of one call on a table of slots, each on at most `SLOTS_PER_CALL` slots."""

    write: Records = {}
    """Records to store. A slot that is taken keeps the record that it has."""
    remove: Sequence[int] = ()
    read: Sequence[int] = ()
