"""How much memory this process can take without being killed for it."""

from collections.abc import Iterator
from pathlib import Path

from kvpool_client._common.errors import ConfigError
from kvpool_server.sizes import format_size

# The files of cgroup v2 and v1: the limit, the use, and the prefix of the page-cache figures.
_CGROUP_FILES = (
    ("memory.max", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)


def check_room(size_bytes: int, root: Path = Path("/")) -> None:
    """Unchecked, too large a segment ends in a kill by the kernel, not in an error."""
    # Page tables, and the node's own connections.
    needed = size_bytes + size_bytes // 256 + (8 << 20)
    for limit, free in (*_host_room(root), *_cgroup_room(root)):
        if needed > free:
            raise ConfigError(
                f"not enough memory: a segment of {size_bytes} bytes ({format_size(size_bytes)}) "
                f"needs {needed} bytes, but {limit} has {free} bytes ({format_size(free)}) free. "
                "Lower the segment size, or give the node more memory."
            )


def _host_room(root: Path) -> Iterator[tuple[str, int]]:
    available_kib = _figures(root / "proc/meminfo").get("MemAvailable:")
    if available_kib is not None:
        yield "this host", 1024 * available_kib


def _cgroup_room(root: Path) -> Iterator[tuple[str, int]]:
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        # Any ancestor may set the limit. In a container, only the mount's top may be visible.
        group = Path(name.lstrip("/"))
        for level in (group, *group.parents):
            folder = root / "sys/fs/cgroup" / controllers / level
            for limit_file, usage_file, prefix in _CGROUP_FILES:
                limit, usage = _read(folder / limit_file), _read(folder / usage_file)
                if limit.isdigit() and usage.isdigit():
                    figures = _figures(folder / "memory.stat")
                    cache = sum(figures.get(f"{prefix}{x}_file", 0) for x in ("active", "inactive"))
                    yield f"the cgroup {folder}", max(0, int(limit) - int(usage) + cache)


def _figures(path: Path) -> dict[str, int]:
    rows = (line.split() for line in _read(path).splitlines())
    return {row[0]: int(row[1]) for row in rows if len(row) > 1 and row[1].isdigit()}


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
