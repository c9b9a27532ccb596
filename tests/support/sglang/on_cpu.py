"""Importing this lets SGLang's unedited wheel run, with HiCache, on a CPU.

It supplies what SGLang takes from CUDA: pinned memory, and the kernels that copy between the
device's pool and the host's. Run it as a module to start SGLang's HTTP server.
"""

import importlib.machinery
import os
import sys
import types

import torch

sys.modules["vllm"] = None  # Neither SGLang nor kvpool's backend may rely on the outer venv's.

# torchvision's library does not load beside the CPU build of torch. Its Python half needs these.
for name in ("nms", "qnms"):
    torch.library.define(f"torchvision::{name}", "(Tensor a, Tensor b, float c) -> Tensor")


class _AbsentKernels(types.ModuleType):
    """sgl_kernel, which has no CPU wheel. Any name can be imported, and fails when called."""

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)

        def kernel(*arguments, **keywords):
            raise NotImplementedError(f"sgl_kernel.{name} needs a GPU")

        return kernel


sys.modules["sgl_kernel"] = _AbsentKernels("sgl_kernel")
sys.modules["sgl_kernel"].__spec__ = importlib.machinery.ModuleSpec("sgl_kernel", None)
torch.cpu.Stream.synchronize = lambda stream: None

from sglang.srt.mem_cache.pool_host import base, common, mha


def _do_nothing(*arguments, **keywords):
    pass


def _device_to_host(src_ptrs, dst_ptrs, src_indices, dst_indices, page_size):
    """For the layout page_first_direct. The sources are every layer's K, and then their V."""
    pages, tokens = dst_indices // page_size, dst_indices % page_size
    layer_count = len(src_ptrs) // len(dst_ptrs)
    is_altered = os.path.exists(os.environ.get("ALTER_KV_IF_THIS_EXISTS", ""))  # For a control.
    for number, layer in enumerate(src_ptrs):
        host = dst_ptrs[number // layer_count]
        rows = layer[src_indices]
        host[pages, number % layer_count, tokens] = rows.flip(-1) if is_altered else rows


def _host_to_device(src_ptrs, dst_ptrs, src_indices, dst_indices, layer_id, page_size):
    pages, tokens = src_indices // page_size, src_indices % page_size
    for host, layer in zip(src_ptrs, dst_ptrs, strict=True):
        layer[dst_indices] = host[pages, layer_id, tokens]


base.HICACHE_HOST_MEMORY_RESERVE_BYTES = 0  # Otherwise it starts only with 10 GiB free.
common._cuda_host_register = common._cuda_host_unregister = _do_nothing
mha._cuda_host_unregister = _do_nothing
mha.transfer_kv_all_layer_direct_lf_pf = _device_to_host
mha.transfer_kv_per_layer_direct_pf_lf = _host_to_device


def serve():
    from sglang.launch_server import run_server
    from sglang.srt.server_args import prepare_server_args

    run_server(prepare_server_args(sys.argv[1:]))


if __name__ == "__main__":
    serve()
