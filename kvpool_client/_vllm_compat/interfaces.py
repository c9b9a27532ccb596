"""The members of vLLM's classes that the connector uses, as protocols that mypy can check.

vLLM is not installed where mypy runs, and its classes differ between versions. Members that only
some versions have are not here: versions.py reads those.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, Protocol

from kvpool_client._common.protocol.identifiers import BlockHash
from kvpool_client._engine.block_pool import BlockPool, CacheBlock

VllmConfig = Any  # It has hundreds of fields, which change with every version.
Worker = Any  # Each platform has its own class.

# A cache group, a block id, and the number of tokens after which the block holds a Mamba state.
Snapshot = tuple[int, int, int]


class LoRARequest(Protocol):
    """A request's LoRA adapter."""

    lora_int_id: int
    lora_name: str
    lora_path: str
    load_inplace: bool


class PlaceholderRange(Protocol):
    """The tokens of a prompt that stand for a multimodal item."""

    offset: int
    length: int

    def get_num_embeds(self) -> int: ...


class MultiModalFeatureSpec(Protocol):
    """One multimodal item of a request, such as an image."""

    identifier: str  # Its key in the encoder cache.
    mm_hash: str | None
    modality: str
    mm_position: PlaceholderRange


class Request(Protocol):
    """A request in vLLM's scheduler."""

    request_id: str
    session_id: str | None
    arrival_time: float  # At the front end, in seconds since 1970.
    trace_headers: Mapping[str, str] | None
    status: Any
    resumable: bool
    all_token_ids: Sequence[int]
    num_tokens: int
    num_prompt_tokens: int
    num_output_tokens: int
    num_computed_tokens: int
    num_in_flight_tokens: int  # Those of the computed tokens whose step has not ended yet.
    shared_prefix_boundary: int  # vLLM keeps a checkpoint after so many tokens, if it is not 0.
    block_hashes: list[BlockHash]
    lora_request: LoRARequest | None
    mm_features: Sequence[MultiModalFeatureSpec]
    cache_salt: str | None
    kv_transfer_params: dict[str, Any] | None


class KVCacheBlock(CacheBlock, Protocol):
    """One block of vLLM's KV cache."""

    is_null: bool  # It is the placeholder for a block that a window or a state no longer needs.
    block_hash: bytes | None  # The hash, followed by the cache group's number.


class KVCacheBlocks(Protocol):
    """A request's blocks, by cache group."""

    blocks: Sequence[Sequence[KVCacheBlock]]


class KVBlockPool(BlockPool, Protocol):
    """vLLM's BlockPool."""

    blocks: Sequence[KVCacheBlock]
    hash_block_size: int

    def get_num_free_blocks(self) -> int: ...


class SingleTypeKVCacheManager(Protocol):
    """vLLM's manager of one cache group."""

    block_size: int
    block_pool: KVBlockPool
    req_to_blocks: Mapping[str, Sequence[KVCacheBlock]]

    def get_num_skipped_tokens(self, num_computed_tokens: int) -> int: ...


class KVCacheManager(Protocol):
    """vLLM's manager of the whole KV cache."""

    block_pool: KVBlockPool
    coordinator: Any
    kv_cache_config: Any
    kv_cache_event_metadata: Sequence[tuple[str, int | None]]  # Each group's kind and window.


class BlockState(Protocol):
    """The Mamba states that one step leaves at block boundaries."""

    boundary_state_offloads: Mapping[str, Sequence[Snapshot]]


class SchedulerOutput(Protocol):
    """What vLLM's scheduler chose for one step."""

    num_scheduled_tokens: Mapping[str, int]
    total_num_scheduled_tokens: int
    preempted_req_ids: Collection[str] | None
    kv_connector_block_state: BlockState | None


class KVConnectorOutput(Protocol):
    """What the ranks' connectors returned from one step."""

    invalid_block_ids: set[int]
    kv_connector_worker_meta: Any


class EngineCore(Protocol):
    """The object that owns vLLM's scheduler and its workers."""

    scheduler: Any
    model_executor: Any

    def get_weight_version(self) -> str | None: ...

    def is_scheduler_paused(self) -> bool: ...
