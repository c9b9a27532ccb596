"""Works out the encoder's fingerprint from what the ranks say, and again if weights may change."""

from typing import Any

from kvpool_client._common.protocol.encoder_keys import encoder_keys
from kvpool_client._vllm_compat.watch import watch_weights
from kvpool_client.vllm._metadata import RankInfo
from kvpool_client.vllm._namespace import model as _model
from kvpool_client.vllm._namespace.tracker import log_namespace
from kvpool_client.vllm._namespace.weights import Weights
from kvpool_client.vllm._options import Options
from kvpool_client.vllm._parallel import rank_of


class EncoderNamespace:
    """Only outputs fresh from the encoder are saved, so the engine's own caches cannot taint it."""

    def __init__(self, engine: Any, options: Options) -> None:
        self._engine, self._options = engine, options
        self._weights = Weights(options.weights_id)
        self._doubted = False
        ranks = self._ask_ranks(is_first=True)
        self.fields = {
            **ranks[0].fields,
            "weights": self._weights.name(ranks, engine.get_weight_version()),
            "tenant_id": options.tenant_id,
            "cache_prefix": options.cache_prefix,
        }
        log_namespace(encoder_keys(self.fields, [])[0], is_first=True)
        watch_weights(engine, self._weights, self._doubt)

    def refresh(self) -> bool:
        """Returns whether the fields have changed. Call it only while the engine is awake."""
        if not self._doubted:
            return False
        self._doubted = False
        ranks = self._ask_ranks(is_first=False)
        weights = self._weights.name(ranks, self._engine.get_weight_version())
        if weights == self.fields["weights"]:
            return False
        self.fields = {**self.fields, "weights": weights}
        log_namespace(encoder_keys(self.fields, [])[0], is_first=False)
        return True

    def _doubt(self) -> None:
        self._doubted = True

    def _ask_ranks(self, *, is_first: bool) -> list[RankInfo]:
        # Not in a step's metadata, which 0.32 does not deliver until a request runs.
        arguments = (is_first, bool(self._options.weights_id))
        return list(self._engine.model_executor.collective_rpc(_describe, args=arguments))


def _describe(worker: Any, is_first: bool, is_named: bool) -> RankInfo:
    config = worker.vllm_config
    rank = rank_of(config)
    weights = _model.live_weights_of(worker, config)
    description = RankInfo(rank, {}, {}, None, weights, weights, None)
    if is_first and rank == 0:
        description.fields = _model.model_fields(config)
        description.checkpoint = None if is_named else _model.checkpoint_of(config)
    return description
