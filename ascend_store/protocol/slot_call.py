"""Describes one batch of operations on a backend's slots, which are numbered keys that each hold a
small record. `storage/slots.py` runs the batch.
"""

from collections.abc import Callable, Sequence

import msgspec

SLOTS_PER_CALL = 128

Records = dict[int, bytes]
"""A map from a slot's number to the record that the slot holds."""
OnRecords = Callable[[Records | None], None]
"""A callback that receives the records that a call has read, or None if the backend failed."""


class SlotCall(msgspec.Struct, frozen=True):
    """One batch of writes, removals and reads on a backend's numbered slots, each of which holds a
    small record. Each of the three covers at most `SLOTS_PER_CALL` slots.
    """

    write: Records = {}
    """The records to store, by slot number. A slot that already has a record is not overwritten."""
    remove: Sequence[int] = ()
    read: Sequence[int] = ()
