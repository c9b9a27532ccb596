"""An Ascend NPU, driven through the C interface of its runtime, CANN, and without torch."""

import ctypes
import os
import re
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from kvpool_client._common.errors import ConfigError

T = TypeVar("T")

_LIBRARY = "libascendcl.so"
_ACL_HOST_REGISTER_MAPPED = 0
_ACL_MEM_LOCATION_TYPE_HOST = 0


class _PointerAttributes(ctypes.Structure):
    """CANN's aclrtPtrAttributes, with spare room for the fields that are not read here."""

    _fields_ = (("id", ctypes.c_uint32), ("type", ctypes.c_int), ("rest", ctypes.c_byte * 120))


def current_npu(protocol: str | None) -> int | None:
    """The calling thread's NPU, or None if it has none or the protocol cannot be ascend.

    An agent with no protocol of its own takes each node's, which may turn out to be ascend.
    """
    if protocol not in ("ascend", None):
        return None
    try:
        runtime = ctypes.CDLL(_LIBRARY, os.RTLD_NOLOAD)
    except OSError:  # No thread has an NPU before something loads the runtime.
        return None
    index = ctypes.c_int32()
    return index.value if runtime.aclrtGetDevice(ctypes.byref(index)) == 0 else None


def parse_npu(device_name: str) -> int:
    """The NPU that a `device_name` such as "3" or "npu:3" names, or 0 if it is empty."""
    found = re.fullmatch(r"(?:npu:)?([0-9]{1,4})", device_name or "0")
    if not found:
        raise ConfigError(
            f"device_name={device_name!r} does not name one NPU, as protocol ascend needs. Give "
            "its number, such as 3 or npu:3, or leave it out for NPU 0."
        )
    return int(found[1])


class Npu:
    """One NPU, and the context that CANN requires on every thread which uses it.

    A thread's context can be replaced but never cleared. So all work runs on threads of this
    class's own, and the caller's current device stays as it was. Any thread may call any method.
    """

    def __init__(self, index: int) -> None:
        self.index = index
        self._runtime = ctypes.CDLL(_LIBRARY)
        self._runtime.aclGetRecentErrMsg.restype = ctypes.c_char_p
        self._context = ctypes.c_void_p()
        _on_new_thread(self._open)

    def run(self, work: Callable[[], T]) -> T:
        """Does the work on a thread that has this NPU's context, and waits for it."""

        def in_context() -> T:
            code = self._runtime.aclrtSetCurrentContext(self._context)
            self._check(code, "be selected", "Restart this process")
            return work()

        return _on_new_thread(in_context)

    def allocate_host(self, size_bytes: int) -> int:
        """Allocate page-locked host memory, and return its address."""

        def allocate() -> int:
            address = ctypes.c_void_p()
            code = self._runtime.aclrtMallocHost(ctypes.byref(address), ctypes.c_size_t(size_bytes))
            self._check(code, f"get {size_bytes} bytes of host memory", "Lower local_buffer_size")
            return address.value or 0

        return self.run(allocate)

    def free_host(self, address: int) -> None:
        self.run(lambda: self._runtime.aclrtFreeHost(ctypes.c_void_p(address)))

    def is_page_locked(self, address: int) -> bool:
        """Whether CANN knows the address as host memory of its own, such as a pinned tensor."""
        attributes = _PointerAttributes()
        arguments = (ctypes.c_void_p(address), ctypes.byref(attributes))
        code = self.run(lambda: self._runtime.aclrtPointerGetAttributes(*arguments))
        return bool(code == 0 and attributes.type == _ACL_MEM_LOCATION_TYPE_HOST)

    def map_host(self, address: int, size_bytes: int) -> int:
        """Maps whole pages of host memory into the NPU, and returns their address there."""

        def map_pages() -> int:
            mapped = ctypes.c_void_p()
            code = self._runtime.aclrtHostRegister(
                ctypes.c_void_p(address),
                ctypes.c_uint64(size_bytes),
                _ACL_HOST_REGISTER_MAPPED,
                ctypes.byref(mapped),
            )
            fix = (
                "That takes an Atlas A2 or later, and a Linux newer than 5.10. Lower the segment "
                "size, or give nodes and engines ASCEND_BUFFER_POOL=4:8, which maps nothing"
            )
            self._check(code, f"map {size_bytes} bytes of shared memory", fix)
            return mapped.value or 0

        return self.run(map_pages)

    def unmap_host(self, address: int) -> None:
        self.run(lambda: self._runtime.aclrtHostUnregister(ctypes.c_void_p(address)))

    def _open(self) -> None:
        # aclInit is optional, and a process may call it only once, so it is left to torch_npu.
        fix = "Give this host or container Ascend's driver and the /dev/davinci* devices"
        count = ctypes.c_uint32()
        self._check(self._runtime.aclrtGetDeviceCount(ctypes.byref(count)), "be found", fix)
        if self.index >= count.value:
            if count.value:
                fix = f"Give a device_name from 0 to {count.value - 1}"
            raise ConfigError(
                f"there is no NPU {self.index}: this process sees {count.value} NPUs. {fix}, and "
                "check ASCEND_RT_VISIBLE_DEVICES."
            )
        self._check(self._runtime.aclrtSetDevice(self.index), "be opened", fix)
        code = self._runtime.aclrtGetCurrentContext(ctypes.byref(self._context))
        self._check(code, "be opened", fix)

    def _check(self, code: int, action: str, fix: str) -> None:
        """Raise a ConfigError that says what the NPU could not do, unless `code` is 0."""
        if code != 0:
            message = (self._runtime.aclGetRecentErrMsg() or b"").decode(errors="replace").strip()
            detail = f"CANN error {code}: {message}" if message else f"CANN error {code}"
            raise ConfigError(f"NPU {self.index} could not {action} ({detail}). {fix}.")


def _on_new_thread(work: Callable[[], T]) -> T:
    """Run `work` on a thread of its own, and return its result.

    It waits for the thread's end, so that the thread keeps nothing alive that the caller then
    drops.
    """
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=run, name="kvpool-npu", daemon=True)
    thread.start()
    thread.join()
    return outcome.result()
