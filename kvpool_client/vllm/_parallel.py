"""What both connectors need to know of an engine's ranks."""

from kvpool_client._vllm_compat.interfaces import VllmConfig


def rank_of(config: VllmConfig) -> int:
    """This worker's rank within its own engine, whatever the data-parallel rank."""
    return int(config.parallel_config.rank % config.parallel_config.world_size)


def launcher_problem(config: VllmConfig) -> str | None:
    """Why no connector can work with this engine's launcher, or None."""
    if config.parallel_config.distributed_executor_backend == "external_launcher":
        return "with external_launcher, the ranks' schedulers would disagree on hits"
    return None
