"""vLLM's own ExtensibleKVCache on a CPU, over a stand-in for the GPU's virtual memory driver.

As on a GPU, touching a block that is not committed ends the process.
"""

import copy
import ctypes
import mmap
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import torch
from vllm.utils import extensible_tensor
from vllm.v1.worker import extensible_kv_cache
from vllm.v1.worker.utils import allocate_kv_cache

_PROT_NONE, _MAP_FIXED, _MAP_NORESERVE = 0, 0x10, 0x4000
_DLPACK_CPU = 1

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_size_t, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]


class HostVmmDriver:
    """vLLM's VmmDriver over host memory. A reservation is a mapping that allows no access."""

    dlpack_device_type = _DLPACK_CPU

    def granularity(self, device_index: int) -> int:
        return mmap.PAGESIZE

    def reserve(self, size: int) -> int:
        return _map_new_pages(0, size, _PROT_NONE)

    def create(self, size: int, device_index: int, export_handle_types: int) -> int:
        return 0  # The pages are made when they are mapped.

    def map(self, address: int, size: int, handle: int) -> None:
        _map_new_pages(address, size, mmap.PROT_READ | mmap.PROT_WRITE)

    def unmap(self, address: int, size: int) -> None:
        _map_new_pages(address, size, _PROT_NONE)

    def free_reserved(self, address: int, size: int) -> None:
        """Addresses are never used again, since the stand-in GPU may still know them."""

    def _nothing(self, *arguments: object) -> None:
        pass

    ensure_context = set_access = release = _nothing


class ExtensibleCache:
    """One rank's KV cache, taken through the steps that a GPU worker takes."""

    def __init__(
        self, config: Any, cache_config: Any, layout: Any, kernel_blocks: list[int] | None
    ) -> None:
        """Reserves addresses for all the blocks of `cache_config`."""
        self._layout, self._kernel_blocks = layout, kernel_blocks
        self._registers = extensible_kv_cache.registers_kv_cache_memory(config)
        with _host_driver():
            self._reserved_config = extensible_kv_cache.pad_kv_cache_segments(
                cache_config, layout, extensible_tensor.granule_size(0)
            )
            self.real = extensible_kv_cache.ExtensibleKVCache(
                self._reserved_config, torch.device("cuda", 0), layout
            )
            self._reserved_views = allocate_kv_cache(
                self._reserved_config,
                torch.device("cpu"),
                layout,
                kernel_blocks,
                self.real.allocate,
            )

    def extend(self, block_count: int) -> tuple[Any, dict[str, torch.Tensor]]:
        """Commits the final size. Returns the config and the tensors that a connector is given."""
        config = copy.copy(self._reserved_config)
        config.num_blocks = block_count
        config.kv_cache_tensors = self.real.committed_kv_cache_tensors(
            config, self._layout, block_count
        )
        runners_config = copy.copy(self._reserved_config)
        runners_config.num_blocks = block_count
        with _host_driver(), _no_device_to_wait_for():
            self.real.commit(block_count, defragment=self._registers, shrink=True)
            views = self.real.committed_views(runners_config, self._layout, self._kernel_blocks)
        return config, self._reserved_views if views is None else views

    def release(self) -> None:
        with _no_device_to_wait_for():
            self.real.release_physical()

    def recommit(self) -> None:
        with _host_driver():
            self.real.recommit()


def _map_new_pages(address: int, size: int, protection: int) -> int:
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE | (_MAP_FIXED if address else 0)
    mapped = _libc.mmap(address, size, protection, flags, -1, 0)
    if mapped == -1:
        raise OSError(ctypes.get_errno(), "mmap failed")
    return mapped


def _host_driver() -> AbstractContextManager[Any]:
    return mock.patch.object(extensible_tensor, "get_vmm_driver", HostVmmDriver)


def _no_device_to_wait_for() -> AbstractContextManager[Any]:
    return mock.patch.object(torch.accelerator, "synchronize")
