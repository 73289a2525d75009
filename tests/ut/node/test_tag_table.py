import numpy as np
import pytest

from ascend_store.node.memory.index import unpack
from ascend_store.node.tag_table import TagTable
from tests.support.fakes.memory_tier import chain


@pytest.mark.parametrize(("tag_mask", "dtype"), [(-1 << 32, np.int64), (0xFFFF_FF00, np.uint32)])
def test_each_slot_remembers_only_its_latest_key(tag_mask, dtype):
    table, keys = TagTable(16, tag_mask, dtype), chain("k", 100)
    table.put(unpack(b"".join(keys[:90])), np.arange(90))
    for value in range(90, 100):
        table.put_one(keys[value], value)

    latest_by_slot = {key[0] % 16: value for value, key in enumerate(keys)}
    values = table.get(unpack(b"".join(keys))).tolist()
    assert values == [table.get_one(key) for key in keys]
    for value, found in enumerate(values):
        assert found == value if value in latest_by_slot.values() else found & tag_mask


def test_an_entry_with_another_tag_has_the_value_zero():
    table = TagTable(16, -1 << 40)
    slots, tags = table.locate_words(np.array([-5, (1 << 50) + 11]))
    assert slots.tolist() == [11, 11]
    table.entries[11] = tags[0] | 7
    assert table.values_of(table.entries[slots], tags).tolist() == [7, 0]
