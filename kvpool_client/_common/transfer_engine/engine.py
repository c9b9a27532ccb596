"""A running Transfer Engine, and the memory that is registered with it."""

import contextlib
import ctypes
import mmap
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from kvpool_client._common.errors import ConfigError
from kvpool_client._common.system.address import Address, resolve
from kvpool_client._common.transfer_engine import advice, build, environment
from kvpool_client._common.transfer_engine.availability import check_available, unavailable
from kvpool_client._common.transfer_engine.npu import Npu, parse_npu

T = TypeVar("T")

_NPU_PAGE_BYTES = 2 << 20


class TransferEngine:
    """One Transfer Engine, on exactly the protocol that was asked for. Any thread may call it.

    Its transfers give up after `timeout_s`, or 5 s if that is more. With ascend it runs on `npu`,
    or on the NPU that `device_name` names if that is None. A thread that transfers needs no NPU
    context: the work is only queued, for Mooncake's own threads, which have one.

    It stops when it is collected. Keep it, and not only its `binding`, while a transfer may run.
    """

    def __init__(
        self,
        protocol: str,
        host: str,
        device_name: str,
        timeout_s: float = 30.0,
        npu: int | None = None,
    ) -> None:
        module = check_available(protocol)
        self.protocol = protocol
        self.version = next((wheel.version for wheel in build.installed_wheels()), "")
        # Whether it can register device memory, and so read a cache in place.
        self.reads_devices = protocol == "ascend" or (
            protocol in ("rdma", "efa") and build.is_for_gpus(module)
        )
        # The caller rounds a range of device memory outwards to this before it registers it.
        self.device_alignment = _NPU_PAGE_BYTES if protocol == "ascend" else 1
        self._is_cuda = build.is_for_cuda(module)
        self._npu: Npu | None = None
        if protocol == "ascend":
            self._npu = Npu(parse_npu(device_name) if npu is None else npu)
            host = _numeric_address(host)
            device_name = ""
        elif protocol == "rdma" and self._is_cuda:
            environment.choose_gpudirect_method()

        # The only reference to Mooncake's object. It is in a list so that _stop can drop it.
        self._bindings: list[Any] = []
        self._memory = contextlib.ExitStack()  # Frees host memory, after the stop.
        # It is not stopped at exit, when daemon threads may still be moving bytes.
        weakref.finalize(self, _stop, self._npu, self._bindings, self._memory).atexit = False
        self._bindings.append(self._run(_start, module, protocol, host, device_name, timeout_s))

    @property
    def binding(self) -> Any:
        """Mooncake's own Python object."""
        return self._bindings[0]

    def allocate(self, size_bytes: int) -> int:
        """Return the address of new, registered host memory that lasts as long as this object."""
        if self._npu:
            address = self._npu.allocate_host(size_bytes)
            self._memory.callback(self._npu.free_host, address)
        else:
            pages = self._memory.enter_context(mmap.mmap(-1, size_bytes, mmap.MAP_PRIVATE))
            address = ctypes.addressof(ctypes.c_char.from_buffer(pages))
        self._register(address, size_bytes, on_device=False)
        return address

    def register(self, address: int, size_bytes: int, *, on_device: bool = False) -> None:
        """Lets transfers use the caller's memory, or raises a ConfigError that says why not."""
        if on_device and not self.reads_devices:
            raise _registration_error(
                size_bytes, on_device, advice.for_unreadable_device_memory(self.protocol)
            )
        if on_device and address % self.device_alignment:
            reason = f"Its address must be a multiple of {self.device_alignment}. Round it down"
            raise _registration_error(size_bytes, on_device, reason)
        if self._npu and not on_device and not self._npu.is_page_locked(address):
            reason = "Ascend takes only host memory that CANN allocated. Use a pinned tensor"
            raise _registration_error(size_bytes, on_device, reason)
        self._register(address, size_bytes, on_device=on_device)

    def register_segment(self, address: int, size_bytes: int) -> int:
        """Registers a node's shared memory, and returns the address at which peers reach it."""
        if not self._npu or environment.relays_ascend_host_memory():
            self._register(address, size_bytes, on_device=False)
            return address
        # The host memory that CANN allocates has no descriptor to share. Other host memory can be
        # mapped into the NPU, and then counts as device memory at its address there.
        mapped = self._npu.map_host(address, size_bytes + -size_bytes % mmap.PAGESIZE)
        self._memory.callback(self._npu.unmap_host, address)
        self._register(mapped, size_bytes, on_device=True)
        return mapped

    def unregister(self, address: int) -> None:
        """Unregister the range that starts at `address`. With ascend, every peer reconnects."""
        self._run(self.binding.batch_unregister_memory, [address])

    def _register(self, address: int, size_bytes: int, *, on_device: bool) -> None:
        location = "*"  # Mooncake finds the NUMA node or GPU, and so the nearest NICs.
        if self._npu:
            location = f"npu:{self._npu.index}" if on_device else "cpu"
        # The batch form is the one that releases the GIL.
        code = self._run(self.binding.batch_register_memory, [address], [size_bytes], location)
        if code != 0:
            reason = advice.after_failed_registration(
                self.protocol, code, size_bytes, on_device=on_device, is_cuda=self._is_cuda
            )
            raise _registration_error(size_bytes, on_device, reason)
        if self._npu:
            self._disconnect_peers(self._npu)

    def _disconnect_peers(self, npu: Npu) -> None:
        """Drop every Ascend connection, so that the next ones cover newly registered memory.

        A connection covers only the memory that was registered before it was made. Mooncake has no
        call to disconnect, but does so whenever memory is unregistered. It connects again at the
        next transfer, and repeats one that was under way.
        """
        page = npu.allocate_host(mmap.PAGESIZE)
        try:
            code = npu.run(lambda: self.binding.batch_register_memory([page], [1], "cpu"))
            if code == 0:
                self.unregister(page)
        finally:
            npu.free_host(page)

    def _run(self, call: Callable[..., T], *arguments: Any) -> T:
        """Make a call, in the NPU's context if there is one."""
        return self._npu.run(lambda: call(*arguments)) if self._npu else call(*arguments)


def _start(module: Any, protocol: str, host: str, device_name: str, timeout_s: float) -> Any:
    """Create and initialise Mooncake's object, or raise ConfigError."""
    transport = protocol.removeprefix("engine-")
    own_name = f"[{host}]:0" if ":" in host else host
    with environment.variables_for_start(protocol, host, timeout_s):
        binding = module.TransferEngine()
        code = binding.initialize(own_name, "P2PHANDSHAKE", transport, device_name)
    if code != 0:
        cause = f"did not start (code {code}; its log says why)"
    elif build.lacks_transport(module, binding, transport):
        # A build with NVLink between hosts takes that when it finds no NIC, even if told not to.
        cause = f"started another transport in place of {transport}"
    else:
        return binding
    del binding  # Destroy it in the NPU's context, and not wherever the error is caught.
    where = f"on {host} with device_name={device_name!r}" if device_name else f"on {host}"
    fix = advice.after_failed_start(protocol)
    raise unavailable(protocol, f"the Transfer Engine {cause} {where}. {fix}")


def _stop(npu: Npu | None, bindings: list[Any], memory: contextlib.ExitStack) -> None:
    """Destroy Mooncake's object, and then free the memory that was registered with it."""
    if npu:
        npu.run(bindings.clear)  # Mooncake's destructor sets the context of the thread it runs on.
    else:
        bindings.clear()
    memory.close()


def _numeric_address(host: str) -> str:
    """Resolve a host name, since CANN takes only IP addresses."""
    try:
        return resolve(Address(host, 0))[1]
    except OSError as error:
        problem = f"{host!r} has no address ({error}). Give this host's IP address in --advertise"
        raise unavailable("ascend", problem) from None


def _registration_error(size_bytes: int, on_device: bool, reason: str) -> ConfigError:
    kind = "device" if on_device else "host"
    return ConfigError(
        f"the Transfer Engine could not register {size_bytes} bytes of {kind} memory. {reason}."
    )
