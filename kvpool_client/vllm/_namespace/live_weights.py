"""Finds the weights in a worker's memory, with a draft model's, and takes their fingerprint."""

import dataclasses
import logging
from collections.abc import Iterator

from vllm.distributed import parallel_state

from kvpool_client._engine.fingerprint import ExpertLayer, LiveWeights, read_live_weights
from kvpool_client._vllm_compat import versions
from kvpool_client._vllm_compat.interfaces import VllmConfig, Worker
from kvpool_client.vllm._namespace.weight_files import draft_config_of
from kvpool_client.vllm._parallel import rank_of

logger = logging.getLogger(__name__)


def live_weights_of(worker: Worker | None, config: VllmConfig) -> LiveWeights | None:
    """The fingerprint of the weights in this worker's memory, or None if it cannot be taken."""
    if worker is None:
        return None
    try:
        return _read(worker, config)
    except Exception as error:  # Quantisers bring tensor types of their own.
        logger.warning("cannot read the weights (%r), so any update ends sharing", error)
        return None


def _read(worker: Worker, config: VllmConfig) -> LiveWeights:
    models = {"": (worker.get_model(), config.model_config.get_hidden_size())}
    is_draft_hidden, freeable = False, set()
    if draft_config := draft_config_of(config):
        # vllm-ascend's worker leaves this method to its model runner.
        owner = worker if hasattr(worker, "get_draft_model") else worker.model_runner
        draft = owner.get_draft_model() if hasattr(owner, "get_draft_model") else None
        if draft is not None:
            models["draft."] = (draft, draft_config.get_hidden_size())
            freeable = {f"draft.{name}" for name in versions.freeable_parameters(draft)}
        is_last_stage = _stage_of(config) == config.parallel_config.pipeline_parallel_size - 1
        is_draft_hidden = draft is None and is_last_stage
    weights = read_live_weights(models, [*_balanced_layers(worker, config)], freeable)
    return dataclasses.replace(weights, is_whole=weights.is_whole and not is_draft_hidden)


def _balanced_layers(worker: Worker, config: VllmConfig) -> Iterator[ExpertLayer]:
    """The layers whose experts vLLM's expert load balancing moves between ranks."""
    if not config.parallel_config.enable_eplb:
        return
    rank = parallel_state.get_ep_group().rank_in_group
    balancer = worker.model_runner.eplb_state  # None on a stage with no experts.
    for number, state in enumerate(balancer.model_states.values() if balancer else ()):
        placements = state.physical_to_logical_map.tolist()  # By layer, the expert in each slot.
        for layer, tensors in enumerate(state.model.expert_weights):
            slots = len(tensors[0])
            experts = placements[layer][rank * slots : (rank + 1) * slots]
            yield ExpertLayer(f"{_stage_of(config)}.{number}.{layer}", tensors, experts)


def _stage_of(config: VllmConfig) -> int:
    parallel = config.parallel_config
    return int(rank_of(config) * parallel.pipeline_parallel_size // parallel.world_size)
