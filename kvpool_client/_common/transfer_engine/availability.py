"""Checks that this host can run a protocol of the Transfer Engine."""

import importlib
from collections.abc import Iterator
from typing import Any

from kvpool_client._common.errors import ConfigError
from kvpool_client._common.transfer_engine import build, machine
from kvpool_client._common.transfer_engine.environment import set_default_tuning

_OLDEST_LIBFABRIC = (1, 18)
_INSTALL_LIBFABRIC = "Install libfabric 1.18 or later, which AWS's EFA installer brings"
# How to get each library that a build links to, by the start of its name.
_LIBRARY_FIXES = {
    ("libfabric",): _INSTALL_LIBFABRIC,
    ("libascendcl", "libllm_datadist", "libmetadef"): "Install CANN, and source its set_env.sh",
    ("libibverbs", "libmlx5", "libnuma", "libcurl"): (
        "Install libibverbs with its providers, libnuma and libcurl"
    ),
}


def check_available(protocol: str) -> Any:
    """Import and return the Transfer Engine's module, if this host can run the protocol.

    Otherwise raise a ConfigError that lists everything that the host lacks.
    """
    names = sorted({wheel.name for wheel in build.installed_wheels()})
    if len(names) > 1:
        raise unavailable(protocol, f"{' and '.join(names)} overwrite each other. Install only one")
    set_default_tuning(protocol)
    try:
        module = importlib.import_module("mooncake.engine")
    except ImportError as error:
        # The name of a build that does not load still tells what it is for.
        name = "".join(names)
        mismatch = None
        if name:
            mismatch = _mismatch(
                protocol,
                is_for_npus=name.endswith("-npu"),
                has_efa=True,
                is_efa_only="-efa" in name,
            )
        problems = [mismatch or _load_failure(protocol, error), *_missing_devices(protocol)]
        raise unavailable(protocol, *problems) from error
    libfabric = build.linked_libfabric(module)
    mismatch = _mismatch(
        protocol,
        is_for_npus=build.is_for_npus(module),
        has_efa=build.has_efa(module),
        is_efa_only=libfabric is not None,
    )
    problems = [mismatch] if mismatch else [*_missing_devices(protocol)]
    if protocol == "efa" and libfabric and libfabric < _OLDEST_LIBFABRIC:
        problems.append(f"libfabric {libfabric[0]}.{libfabric[1]} is too old. {_INSTALL_LIBFABRIC}")
    if problems:
        raise unavailable(protocol, *problems)
    return module


def unavailable(protocol: str, *problems: str) -> ConfigError:
    """Build the error for a protocol that cannot run.

    Each problem is a cause and then its fix, without the last full stop.
    """
    return ConfigError(
        f"protocol={protocol!r} is unavailable: {'. Also, '.join(problems)}, or use protocol tcp."
    )


def _mismatch(protocol: str, *, is_for_npus: bool, has_efa: bool, is_efa_only: bool) -> str | None:
    """Return the problem if the installed build lacks the protocol, or else None.

    The build itself would ignore the protocol, and silently start another transport.
    """
    if protocol == "ascend" and not is_for_npus:
        cause = "it needs the Transfer Engine's NPU build. Install"
    elif protocol == "efa" and not has_efa:
        cause = "it needs an EFA build of the Transfer Engine. Install"
    elif protocol == "rdma" and is_efa_only:
        cause = (
            "the Transfer Engine's EFA build would use TCP instead. Use protocol efa, or install"
        )
    elif protocol == "rdma" and is_for_npus:
        cause = "the Transfer Engine's NPU build has no rdma. Use protocol ascend, or install"
    else:
        return None
    return f"{cause} kvpool's extra {build.suitable_extra(protocol)} in place of the present build"


def _load_failure(protocol: str, error: ImportError) -> str:
    """Return the problem for a module that failed to import."""
    extra = build.suitable_extra(protocol)
    if isinstance(error, ModuleNotFoundError):
        return f"the Transfer Engine is not installed. Install kvpool's extra {extra}"
    fixes = (fix for names, fix in _LIBRARY_FIXES.items() if any(n in str(error) for n in names))
    fix = next(fixes, f"Install that, or kvpool's extra {extra}, whose build suits this machine")
    return f"the Transfer Engine does not load ({error}). {fix}"


def _missing_devices(protocol: str) -> Iterator[str]:
    """Yield a problem if this host has no NIC for the protocol."""
    drivers = set(machine.rdma_drivers()) if machine.can_open_rdma_devices() else None
    if protocol == "rdma" and drivers is None:
        yield "/dev/infiniband has no RDMA device. Give this host or container one"
    elif protocol == "rdma" and drivers == {"efa"}:
        yield (
            "this host's only RDMA devices are EFA devices. Use protocol efa, with kvpool's extra "
            f"{build.suitable_extra('efa')}"
        )
    elif protocol == "efa" and "efa" not in (drivers or ()):
        yield "/dev/infiniband has no EFA device. Give this instance or container one"
