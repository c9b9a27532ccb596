"""Identifies the installed build of the Transfer Engine, and the one that suits this machine.

Mooncake publishes a wheel for each kind of hardware. All install the same `mooncake` package.
"""

import ctypes
import importlib.util
from pathlib import Path
from typing import Any, NamedTuple

from kvpool_client._common.transfer_engine import machine

# mooncake::TransferEngine::getTransport(const std::string&), which has no Python binding.
_GET_TRANSPORT = (
    "_ZN8mooncake14TransferEngine12getTransportE"
    "RKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE"
)


class Wheel(NamedTuple):
    """An installed distribution of the Transfer Engine."""

    name: str
    version: str


class _ShortString(ctypes.Structure):
    """A std::string of libstdc++, for text of up to 15 bytes, which it holds in place."""

    _fields_ = (("data", ctypes.c_void_p), ("size", ctypes.c_size_t), ("text", ctypes.c_char * 16))


def installed_wheels() -> list[Wheel]:
    """Return the wheels installed where `mooncake` is. A build from source may have none."""
    package = importlib.util.find_spec("mooncake")
    if not package or not package.submodule_search_locations:
        return []
    folder = Path(next(iter(package.submodule_search_locations))).parent
    # By folder name: importlib.metadata would parse a file of every installed package.
    stems = (path.stem for path in folder.glob("mooncake_transfer_engine*.dist-info"))
    parts = (stem.partition("-") for stem in stems)
    return sorted(Wheel(name.replace("_", "-"), version) for name, _, version in parts)


def is_for_npus(module: Any) -> bool:
    """Whether it is the NPU build.

    The module has no flag for this, but only that build links to Ascend's runtime.
    """
    return hasattr(ctypes.CDLL(module.__file__), "aclrtSetDevice")


def has_efa(module: Any) -> bool:
    return bool(getattr(module, "SUPPORT_EFA", False))


def is_for_cuda(module: Any) -> bool:
    return bool(getattr(module, "SUPPORT_CUDA", False))


def is_for_gpus(module: Any) -> bool:
    return any(getattr(module, f"SUPPORT_{kind}", False) for kind in ("CUDA", "HIP", "MUSA"))


def linked_libfabric(module: Any) -> tuple[int, int] | None:
    """The major and minor version of the libfabric that the build links to, if it does.

    Such a build has EFA in place of RDMA. One that has both loads libfabric as EFA starts.
    """
    version = getattr(ctypes.CDLL(module.__file__), "fi_version", None)
    return divmod(version(), 1 << 16) if version else None


def lacks_transport(module: Any, binding: Any, name: str) -> bool:
    """Whether a started Transfer Engine lacks the named transport. False if it cannot tell."""
    get_transport = getattr(ctypes.CDLL(module.__file__), _GET_TRANSPORT, None)
    if get_transport is None:
        return False
    get_transport.argtypes = [ctypes.c_void_p, ctypes.POINTER(_ShortString)]
    get_transport.restype = ctypes.c_void_p
    argument = _ShortString(size=len(name), text=name.encode())
    argument.data = ctypes.addressof(argument) + _ShortString.text.offset
    return get_transport(binding.get_engine_ptr(), argument) is None


def suitable_extra(protocol: str) -> str:
    """The extra of kvpool whose build runs the protocol on this machine."""
    takes_any_build = protocol == "engine-tcp"
    if protocol == "ascend" or (takes_any_build and machine.has_npu()):
        return "te-npu"
    cuda = machine.cuda_major_version()
    if protocol == "efa" or (takes_any_build and "efa" in machine.rdma_drivers()):
        if cuda is None:
            return "te-efa-cpu"
        return "te-efa-cuda13" if cuda >= 13 else "te-efa"
    if cuda is not None:
        return "te-cuda13" if cuda >= 13 else "te-cuda12"
    return "te-rocm" if machine.has_amd_gpu() else "te-cpu"
