"""Checks that this process can allocate a segment without being killed for it."""

from collections.abc import Iterator
from pathlib import Path

from kvpool_client._common.errors import ConfigError
from kvpool_server.sizes import format_size

# For cgroup v2 and v1: the limit's file, the usage's file, and the prefix in memory.stat.
_CGROUP_FILES = (
    ("memory.max", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)


def check_room(size_bytes: int, root: Path = Path("/")) -> None:
    """Raise ConfigError if the host or a cgroup has too little free memory for the segment.

    Without this check, too large a segment ends in a kill by the kernel, not in an error.
    """
    # The extra is for page tables, and for the node's own connections.
    needed = size_bytes + size_bytes // 256 + (8 << 20)
    for limit, free in (*_host_free_bytes(root), *_cgroup_free_bytes(root)):
        if needed > free:
            raise ConfigError(
                f"not enough memory: a segment of {size_bytes} bytes ({format_size(size_bytes)}) "
                f"needs {needed} bytes, but {limit} has {free} bytes ({format_size(free)}) free. "
                "Lower the segment size, or give the node more memory."
            )


def _host_free_bytes(root: Path) -> Iterator[tuple[str, int]]:
    available_kib = _read_counters(root / "proc/meminfo").get("MemAvailable:")
    if available_kib is not None:
        yield "this host", 1024 * available_kib


def _cgroup_free_bytes(root: Path) -> Iterator[tuple[str, int]]:
    """Yield the name and the free bytes of each cgroup that limits this process's memory."""
    for line in _read_or_empty(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        # Any ancestor may set the limit. In a container, only the mount's top may be visible.
        group = Path(name.lstrip("/"))
        for level in (group, *group.parents):
            folder = root / "sys/fs/cgroup" / controllers / level
            for limit_file, usage_file, prefix in _CGROUP_FILES:
                limit, usage = (
                    _read_or_empty(folder / limit_file),
                    _read_or_empty(folder / usage_file),
                )
                if limit.isdigit() and usage.isdigit():
                    counters = _read_counters(folder / "memory.stat")
                    # The kernel can reclaim the page cache, so it counts as free.
                    cache = counters.get(f"{prefix}active_file", 0)
                    cache += counters.get(f"{prefix}inactive_file", 0)
                    yield f"the cgroup {folder}", max(0, int(limit) - int(usage) + cache)


def _read_counters(path: Path) -> dict[str, int]:
    """Read a file that has a name and a number on each line."""
    rows = (line.split() for line in _read_or_empty(path).splitlines())
    return {row[0]: int(row[1]) for row in rows if len(row) > 1 and row[1].isdigit()}


def _read_or_empty(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
