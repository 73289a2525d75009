"""Writes small weight files without torch."""

import json
import random


def write_safetensors(path, tensors):
    """Write a safetensors file. `tensors` maps each name to its bytes."""
    header, end = {"__metadata__": {"written": path.name}}, 0
    for name, data in tensors.items():
        header[name] = {
            "dtype": "U8",
            "shape": [len(data)],
            "data_offsets": [end, end := end + len(data)],
        }
    text = json.dumps(header).encode()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(len(text).to_bytes(8, "little") + text + b"".join(tensors.values()))


def random_tensors(seed, count=4, size=1000):
    chance = random.Random(seed)
    return {f"layer.{i}": chance.randbytes(size) for i in range(count)}
