"""Remembers a value for a set of KV tensors, for as long as their owner keeps them."""

import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Generic, TypeVar

import torch

Value = TypeVar("Value")
Caches = Sequence[Sequence[torch.Tensor]]
"""A model's KV cache: `caches[g]` lists the tensors of group g, whose dimension 0 counts blocks."""

_MAX_ENTRIES = 8


class TensorMemo(Generic[Value]):
    """Calls `build` once for tensors that are passed again and again.

    Describing a cache and planning its copies takes longer than copying a short prompt. The key has
    each tensor's address, shape, strides and dtype, since any of them may change in place. It also
    has the tensor's identity: a value follows its own tensors if their storage moves, so it must
    not be given to other tensors that later occupy the old address.

    A value may keep the tensors' memory alive. It is therefore forgotten as soon as any of the
    tensors that it was built for is garbage.
    """

    def __init__(self, build: Callable[[Caches], Value]) -> None:
        self._build = build
        self._entries: dict[Hashable, tuple[Value, list[weakref.ref[torch.Tensor]]]] = {}

    def get(self, caches: Caches) -> Value:
        """Return the value for these tensors, building it if it is not remembered."""
        try:
            key = tuple(
                tuple([(id(t), t.data_ptr(), t.shape, t.stride(), t.dtype) for t in group])
                for group in caches
            )
        except (AttributeError, RuntimeError):  # They are not plain tensors.
            return self._build(caches)
        if (entry := self._entries.get(key)) is not None:
            return entry[0]

        def forget(_: object) -> None:
            self._entries.pop(key, None)

        value = self._build(caches)
        if len(self._entries) >= _MAX_ENTRIES:
            self.clear()
        self._entries[key] = value, [weakref.ref(t, forget) for group in caches for t in group]
        return value

    def clear(self) -> None:
        """Forget every value."""
        self._entries.clear()
