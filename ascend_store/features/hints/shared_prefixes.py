"""Distinguishes a prefix that several conversations share from one that belongs to just one."""

import zlib

from ascend_store.core.pages import KEY_BYTES
from ascend_store.node.memory.index import Keys
from ascend_store.node.plugins import NodeObserver
from ascend_store.node.tag_table import TagTable
from ascend_store.protocol import wire

_NUM_MARKS = 1 << 19
_MAX_MARK = (1 << 32) - 1
_NO_MARK, _FORK = 0, 1
"""The special values that `SharedPrefixTable` stores for a key: nothing is known, or two
conversations diverge after this key. Any higher value means that a prompt ended at the key, and is
a hash of that request's id.
"""


class SharedPrefixTable(NodeObserver):
    """Finds out how much of a prompt other conversations share, such as a system prompt. It does so
    by marking the keys at which prompts end, and the keys after which two prompts diverge
    (*forks*).

    The first prompt that continues from the end of an earlier prompt is that conversation's next
    turn. Any other overlap with an earlier prompt is a fork, and all keys up to a fork are shared.

    The table has a fixed size and may lose a mark, so every prompt that diverges at a fork marks
    that fork again.
    """

    def __init__(self) -> None:
        self._marks = TagTable(_NUM_MARKS, tag_mask=~_MAX_MARK)

    def on_lookup_answered(
        self, engine: wire.EngineInfo | None, lookup: wire.LookupRequest, found: wire.LookupResult
    ) -> None:
        """Update the table from one lookup. Mark the last key that the prompt has in common with
        earlier prompts as a fork, unless the prompt is a conversation's next turn. Also mark the
        key at which the prompt ends.
        """
        if lookup.is_refresh:
            return
        seen_bytes = found.num_seen * KEY_BYTES
        has_new_keys = seen_bytes < len(lookup.prefix)
        own_mark = zlib.crc32(lookup.request_id.encode()) | 2  # `hash` varies between processes.
        if seen_bytes:
            last_seen = lookup.prefix[seen_bytes - KEY_BYTES : seen_bytes]
            mark = self._marks.get_one(last_seen)
            if _FORK < mark <= _MAX_MARK and has_new_keys:
                self._marks.put_one(last_seen, _NO_MARK)  # A prompt has only one next turn.
            elif mark != own_mark or not lookup.request_id:  # No request forks from itself.
                self._marks.put_one(last_seen, _FORK)
        if has_new_keys:
            self._marks.put_one(lookup.prefix[-KEY_BYTES:], own_mark)

    def num_shared(self, keys: Keys) -> int:
        """Return how many leading keys of a chain other conversations are known to share."""
        is_fork: bytes = (self._marks.get(keys) == _FORK).tobytes()
        return is_fork.rfind(1) + 1
