"""Starts Mooncake's Transfer Engine on exactly the protocol that was asked for."""

import glob
import importlib
import math
import os
import sys
import threading
from pathlib import Path
from typing import Any

from kvpool_client._errors import ConfigError

_PACKAGE = "mooncake-transfer-engine"
_TUNING = {
    "MC_LOG_LEVEL": "WARNING",
    "MC_TCP_ENABLE_CONNECTION_POOL": "1",
    "MC_TCP_MAX_QUEUED_TRANSFERS_PER_PEER": "65535",
    "MC_TCP_SLICE_SIZE": "1048576",
}
_environment_lock = threading.Lock()


def check_available(protocol: str) -> Any:
    """The engine's module, or a ConfigError that says what this host lacks for the protocol."""

    def unavailable(reason: str) -> ConfigError:
        return ConfigError(f"protocol={protocol!r} is unavailable: {reason}, or use protocol tcp.")

    flavours = _installed_flavours()
    if len(flavours) > 1:
        raise unavailable(f"{' and '.join(flavours)} overwrite each other. Install only one")
    if protocol == "ascend" and flavours != [f"{_PACKAGE}-npu"]:
        raise unavailable("it needs the Transfer Engine's NPU build. Install the extra te-npu")
    if protocol == "rdma" and not glob.glob("/dev/infiniband/uverbs*"):
        raise unavailable("/dev/infiniband has no RDMA device. Give this host or container one")
    for name, value in _TUNING.items():
        os.environ.setdefault(name, value)
    try:
        return importlib.import_module("mooncake.engine")
    except ImportError as error:
        raise unavailable(
            f"the Transfer Engine does not load ({error}). Install one of kvpool's te-* extras, "
            "such as te-cuda12 or te-cpu, with libibverbs, libnuma and libcurl"
        ) from error


def _installed_flavours() -> list[str]:
    # By folder name: importlib.metadata would parse a file of every installed package.
    pattern = f"{_PACKAGE.replace('-', '_')}*.dist-info"
    found = (path for folder in sys.path for path in Path(folder).glob(pattern))
    return sorted({path.name.split("-")[0].replace("_", "-") for path in found})


def start_engine(protocol: str, host: str, device_name: str, timeout_s: float = 30.0) -> Any:
    """`timeout_s` is when the engine's calls give up. It takes no less than 5 s."""
    module = check_available(protocol)
    # Left alone, the engine ignores `protocol`: it takes RDMA if it finds any, else TCP.
    switches = {
        "MC_FORCE_TCP": protocol == "engine-tcp",
        "MC_FORCE_HCA": protocol == "rdma",
        "MC_USE_IPV6": ":" in host,
    }
    settings = {name: "1" for name, on in switches.items() if on}
    # A call to a dead node spins on a whole core until it gives up.
    settings["MC_TRANSFER_TIMEOUT"] = str(math.ceil(timeout_s))
    with _environment_lock:
        before = {name: os.environ.pop(name, None) for name in switches | settings}
        os.environ.update(settings)
        try:
            engine = module.TransferEngine()
            own_name = f"[{host}]:0" if ":" in host else host
            code = engine.initialize(
                own_name, "P2PHANDSHAKE", protocol.removeprefix("engine-"), device_name
            )
        finally:
            for name, value in before.items():
                os.environ.pop(name, None)
                if value is not None:
                    os.environ[name] = value
    if code != 0:
        raise ConfigError(
            f"protocol={protocol!r} is unavailable: the Transfer Engine did not start (code "
            f"{code}) with device_name={device_name!r}. Its log says why."
        )
    return engine


def register_memory(engine: Any, address: int, size: int) -> None:
    # The batch form is the one that releases the GIL.
    if engine.batch_register_memory([address], [size]) != 0:
        raise ConfigError(
            f"the Transfer Engine could not register {size} bytes. Raise the locked-memory "
            "limit (ulimit -l), or give the container IPC_LOCK."
        )
