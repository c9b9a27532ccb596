"""Describes where a tensor, array or buffer lies in memory, without importing torch."""

import sys
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def place_of(tensor: Any) -> tuple[int, Any]:
    """Return a tensor's address, and its torch device, which is None for host memory."""
    return tensor.data_ptr(), None if tensor.is_cpu else tensor.device


def as_array(value: Any) -> npt.NDArray[Any]:
    """Return a numpy array over the memory of an array or buffer. It does not take a tensor."""
    try:
        array = value if isinstance(value, np.ndarray) else np.asarray(memoryview(value))
    except TypeError:
        raise TypeError(
            f"a value must be a tensor, array or buffer, or a list of them, "
            f"not {type(value).__name__}"
        ) from None
    if array.dtype.hasobject:
        raise TypeError("an array of Python objects has no bytes to store; use a numeric dtype")
    return array


class Span(NamedTuple):
    """A range of addresses, with the object that keeps it mapped."""

    address: int
    size: int
    device: Any = None  # A torch device, or None for host memory.
    owner: Any = None


@dataclass(frozen=True)
class View:
    """The address, shape and strides of a tensor or array, seen as bytes.

    Its last axis is the bytes of one element, and its strides count bytes. `owner` is the object
    that keeps the memory alive.
    """

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    writable: bool
    owner: Any
    device: Any = None  # A torch device, or None for host memory.

    @staticmethod
    def of(value: Any) -> "View":
        """Describe a tensor, array or buffer, without copying it."""
        if not is_tensor(value):
            array = as_array(value)
            shape = (*array.shape, array.itemsize)
            strides = (*array.strides, 1)
            return View(array.ctypes.data, shape, strides, array.flags.writeable, array)
        if value.is_meta or value.is_sparse:
            raise ValueError("a meta or sparse tensor has no plain memory; pass a dense one")
        item_bytes = value.element_size()
        strides = (*(stride * item_bytes for stride in value.stride()), 1)
        address, device = place_of(value)
        return View(address, (*value.shape, item_bytes), strides, True, value, device)

    def span(self) -> Span:
        """Return the range from its lowest address to its highest, with any gaps."""
        if 0 in self.shape:
            return Span(self.address, 0, self.device, self.owner)
        # How far each axis reaches from the first element. A stride can be negative.
        reach = [(n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True)]
        lowest = self.address + sum(r for r in reach if r < 0)
        return Span(lowest, sum(map(abs, reach)) + 1, self.device, self.owner)

    def runs(self, first_axis: int) -> tuple[npt.NDArray[np.int64], int]:
        """Return the offsets and the common size of the contiguous ranges of one element.

        That is an element of the axes before `first_axis`, so `runs(1)` describes `view[0]`.
        """
        axes = list(zip(self.shape, self.strides, strict=True))[first_axis:]
        size = 1
        while axes:  # The innermost axes that are contiguous make up one range.
            count, stride = axes[-1]
            if stride != size and count != 1:
                break
            size *= count
            axes.pop()
        offsets = np.zeros(1, np.int64)
        for count, stride in axes:
            offsets = (offsets[:, None] + np.arange(count) * stride).ravel()
        return offsets, size
