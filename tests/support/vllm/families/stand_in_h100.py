"""Makes this process's vLLM believe that it has two H100s, as far as constructing a model needs.

A model's cache depends on the platform: vLLM has other classes, backends and block sizes for a
CPU. Here it takes its CUDA code, with every tensor on the meta device. No kernel can run.
"""

import contextlib
import os
import sys
import types
from importlib.machinery import ModuleSpec
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from transformers.utils import is_torchvision_available
from vllm import platforms
from vllm.platforms.interface import DeviceCapability, Platform, PlatformEnum

# vLLM leaves a backend out if it cannot import that backend's kernels.
_COMPILED_MODULES = (
    "vllm._C_stable_libtorch",
    "vllm._flashmla_C",
    "vllm._flashmla_extension_C",
    "vllm.vllm_flash_attn._vllm_fa2_C",
    "vllm.vllm_flash_attn._vllm_fa3_C",
)
# Constructors insist on DeepGEMM, import kernels that need NVIDIA's CuTe compiler, or allocate
# buffers for queries that ranks exchange. No cache depends on these answers.
_KERNEL_QUESTIONS = (
    ("vllm.model_executor.layers.attention.mla_attention", "allocate_shardq_buffers", None),
    ("vllm.model_executor.layers.sparse_attn_indexer", "has_deep_gemm", True),
    ("vllm.models.glm5next.nvidia.sparse_indexer", "has_deep_gemm", True),
    ("vllm.models.deepseek_v41.nvidia.ops.mhc", "ampere_mhc_max_tokens", 0),
    ("vllm.models.deepseek_v41.nvidia.model", "is_hopper", False),
)
_MEMORY_BYTES, _MULTIPROCESSORS = 80 << 30, 132


def install():
    """Call it before importing the rest of vLLM, whose modules read the platform as they load."""
    sys.modules.update({name: types.ModuleType(name) for name in _COMPILED_MODULES})
    sys.modules["vllm.third_party.flashmla.flash_mla_interface"] = mock.MagicMock()
    # With these, vLLM keeps Triton although it finds no GPU. Some modules need it to be imported.
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    platforms.vllm_version_matches_substr = _returning(False)
    _choose_platform()

    # It comes before _Kernels, since its imports register a shape for any kernel that is there.
    import vllm.model_executor.layers.linear  # noqa: F401
    from vllm.model_executor.models import registry
    from vllm.v1.worker.workspace import init_workspace_manager

    torch.ops._C = _Kernels()
    if not is_torchvision_available():  # Some models' modules import it for their vision towers.
        for name in ("", ".transforms", ".transforms.v2", ".transforms.functional"):
            name = f"torchvision{name}"
            sys.modules[name] = mock.MagicMock(__spec__=ModuleSpec(name, None))
    registry._run_in_subprocess = lambda inspect: inspect()  # A child would have no stand-in.
    init_workspace_manager(torch.device("meta"))


def _choose_platform():
    assert platforms._current_platform is None, "vLLM has already chosen its platform"
    # Importing the CUDA platform's class can already ask for the platform, so the object is first.
    platform = platforms._current_platform = Platform()
    platform._enum = PlatformEnum.CUDA
    from vllm.platforms.cuda import NonNvmlCudaPlatform

    answers = {
        "get_device_capability": DeviceCapability(9, 0),
        "get_device_name": "NVIDIA H100",
        "get_device_total_memory": _MEMORY_BYTES,
        "num_compute_units": _MULTIPROCESSORS,
        "device_count": 2,
        "current_device": 0,
        "is_integrated_gpu": False,
        "is_pin_memory_available": False,
        "import_kernels": None,
    }
    methods = {name: staticmethod(_returning(answer)) for name, answer in answers.items()}
    platform.__class__ = type("StandInH100", (NonNvmlCudaPlatform,), methods)


@contextlib.contextmanager
def constructing():
    """Inside it, a model's constructor can make tensors and streams for the GPU."""
    with contextlib.ExitStack() as stack:
        for module, function, answer in _KERNEL_QUESTIONS:
            if hasattr(sys.modules.get(module), function):
                stack.enter_context(mock.patch(f"{module}.{function}", _returning(answer)))
        stack.enter_context(mock.patch.multiple(torch.cuda, Stream=_Idle, Event=_Idle))
        stack.enter_context(mock.patch("torch.accelerator.current_device_index", _returning(0)))
        stack.enter_context(mock.patch("torch.accelerator.empty_cache"))
        stack.enter_context(torch.device("meta"))
        stack.enter_context(_MetaForGpu())
        yield


def _returning(answer):
    return lambda *arguments, **keywords: answer


class _Kernels:
    """vLLM's compiled operators. Constructors keep some for later, and ask others what is there."""

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return mock.Mock(return_value=False)


class _Idle:
    """A CUDA stream or event on which nothing ever runs."""

    def __init__(self, *arguments, **keywords):
        pass


class _MetaForGpu(TorchFunctionMode):
    """Puts a tensor on the meta device if it is asked for on a GPU."""

    def __torch_function__(self, function, tensor_types, arguments=(), keywords=None):
        keywords = dict(keywords or {})
        device = keywords.get("device")
        if isinstance(device, int) or str(device).startswith("cuda"):
            keywords["device"] = "meta"
        return function(*arguments, **keywords)
