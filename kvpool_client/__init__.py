"""The client library of kvpool, a KV-cache pool for LLM serving."""

from kvpool_client._agent.agent import Agent, PutOutcome
from kvpool_client._common.errors import ConfigError, PoolUnavailable
from kvpool_client._memory.batches import BlockCache

__all__ = ["Agent", "BlockCache", "ConfigError", "PoolUnavailable", "PutOutcome"]
