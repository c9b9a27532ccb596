"""Keeps the encoder cache's namespace current, by probing the ranks."""

from kvpool_client._common.protocol.encoder_keys import encoder_keys
from kvpool_client._engine.rank_info import RankInfo
from kvpool_client._engine.weights import WeightsTracker
from kvpool_client._vllm_compat.interfaces import EngineCore, Worker
from kvpool_client._vllm_compat.weight_updates import patch_weight_updates
from kvpool_client.vllm._namespace.live_weights import live_weights_of
from kvpool_client.vllm._namespace.model import engine_fields, read_rank_info, with_target_model
from kvpool_client.vllm._options import Options
from kvpool_client.vllm._parallel import rank_of


class EncoderNamespace:
    """The fields of the namespace in which an engine's encoder outputs are stored.

    It probes by a call on the workers, since 0.32 delivers a step's metadata only once a request
    runs. Only outputs that are fresh from the encoder are saved, so unlike the KV connector it need
    not follow what the engine's own caches hold.
    """

    def __init__(self, engine: EngineCore, options: Options) -> None:
        self._engine = engine
        self._weights = weights = WeightsTracker(options.weights_id)
        weights.start_probe()
        ranks = engine.model_executor.collective_rpc(_first_probe, args=(bool(options.weights_id),))
        name = weights.name(ranks, engine.get_weight_version())
        self.fields = engine_fields(ranks, name, options)
        weights.log_namespace(encoder_keys(self.fields, [])[0], is_first=True)
        patch_weight_updates(engine, weights.on_worker_call, weights.invalidate)

    def refresh(self) -> bool:
        """Returns whether the fields have changed. Call it only while the engine is awake."""
        if not self._weights.needs_probe:
            return False
        self._weights.start_probe()
        ranks = self._engine.model_executor.collective_rpc(_later_probe)
        name = self._weights.name(ranks, self._engine.get_weight_version())
        if name == self.fields["weights"]:
            return False
        self.fields = {**self.fields, "weights": name}
        self._weights.log_namespace(encoder_keys(self.fields, [])[0], is_first=False)
        return True


# These two run in the workers.


def _first_probe(worker: Worker, has_weights_id: bool) -> RankInfo:
    return read_rank_info(worker, with_target_model(worker.vllm_config), has_weights_id)


def _later_probe(worker: Worker) -> RankInfo:
    config = with_target_model(worker.vllm_config)
    return RankInfo(rank_of(config), weights=live_weights_of(worker, config))
