"""What both connectors need to know of an engine's ranks."""

from typing import Any


def rank_of(config: Any) -> int:
    """Within its own engine, whatever the data-parallel rank."""
    return int(config.parallel_config.rank % config.parallel_config.world_size)


def launcher_problem(config: Any) -> str | None:
    if config.parallel_config.distributed_executor_backend == "external_launcher":
        return "with external_launcher, the ranks' schedulers would disagree on hits"
    return None
