"""kvpool as a storage backend of SGLang's HiCache. docs/sglang.md says how to use it."""

from typing import TYPE_CHECKING, Any

from kvpool_client.sglang._version import check_version

if TYPE_CHECKING:
    from kvpool_client.sglang._storage import KVPoolStorage

__all__ = ["KVPoolStorage"]


def __getattr__(name: str) -> Any:
    """Checks SGLang's version before the imports that another version may lack."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    import sglang

    check_version(str(sglang.__version__))
    from kvpool_client.sglang._storage import KVPoolStorage

    return KVPoolStorage
