"""kvpool as the second tier of LMCache's multiprocess server. docs/lmcache.md is its manual."""

from kvpool_client.lmcache._adapter import KVPoolAdapter

__all__ = ["KVPoolAdapter"]
