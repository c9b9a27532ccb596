"""The client library of kvpool, a KV-cache pool for LLM serving."""

from kvpool_client._agent.agent import Agent
from kvpool_client._agent.async_agent import AsyncAgent
from kvpool_client._agent.replies import PutOutcome
from kvpool_client._common.errors import ConfigError, PoolUnavailable
from kvpool_client._memory.batches import BlockCache

__all__ = ["Agent", "AsyncAgent", "BlockCache", "ConfigError", "PoolUnavailable", "PutOutcome"]
