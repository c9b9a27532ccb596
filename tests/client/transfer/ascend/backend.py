"""Loads KVPoolBackend under vllm-ascend's own base class and backend table."""

import contextlib
import importlib
import importlib.machinery
import importlib.util
import sys

import pytest
from support.wheels import sources_of

from kvpool_client._plugin import register_ascend_backend
from kvpool_client._vllm_compat.ascend_backend import ASCEND_BACKENDS


@contextlib.contextmanager
def backend_under(version):
    """Yield the class KVPoolBackend, as that version of vllm-ascend would load it."""
    import vllm.platforms.interface

    sources = sources_of(f"vllm-ascend=={version}")
    with pytest.MonkeyPatch.context() as patch:
        # The packages above the backends set up an NPU when they are imported.
        names = ASCEND_BACKENDS.split(".")
        for depth in range(1, len(names)):
            spec = importlib.machinery.ModuleSpec(".".join(names[:depth]), None, is_package=True)
            spec.submodule_search_locations = [str(sources.joinpath(*names[:depth]))]
            sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        if not hasattr(vllm.platforms.interface, "set_assigned_physical_gpu_ids"):
            patch.setattr(vllm.platforms.interface, "set_assigned_physical_gpu_ids", None, False)
        register_ascend_backend()
        entry = sys.modules[ASCEND_BACKENDS].backend_map["kvpool"]
        yield getattr(importlib.import_module(entry["path"]), entry["name"])
    for name in [name for name in sys.modules if name.startswith(("vllm_ascend", entry["path"]))]:
        del sys.modules[name]


def register_buffers(backend, ranges):
    """Register memory with a backend, in the form that its version of vllm-ascend uses."""
    base = sys.modules[type(backend).__base__.__module__]
    if descriptor := getattr(base, "BufferDescriptor", None):
        backend.register_buffer([descriptor(address=at, size_bytes=size) for at, size in ranges])
    else:
        backend.register_buffer(*map(list, zip(*ranges, strict=True)))
