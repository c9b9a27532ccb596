"""Gives a simulated engine a made-up encoder, behind vLLM's real encoder cache and connector glue.

An output is a function of the picture and the weights, and each step checks those that it uses.
"""

import hashlib
import pickle
import zlib
from types import SimpleNamespace

import torch
from vllm.config import ECTransferConfig
from vllm.distributed.ec_transfer import ec_transfer_state
from vllm.distributed.ec_transfer.ec_connector.base import ECConnectorRole
from vllm.distributed.ec_transfer.ec_connector.factory import ECConnectorFactory
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.v1.core.encoder_cache_manager import EncoderCacheManager
from vllm.v1.worker.gpu.ec_connector import ActiveECConnector

from support.vllm.sim import SimExecutor, SteppedCore

_WIDTH = 64


class _Feature(MultiModalFeatureSpec):
    picture: str  # What it shows, whatever it is named.


def content_hash(picture):
    return hashlib.sha256(picture.encode()).hexdigest()


def showing(*items):
    """A request's fields, for items of (picture, offset, length) and optionally another name."""
    features, meaning = [], {}
    for picture, offset, length, *alias in items:
        name = alias[0] if alias else content_hash(picture)
        place = PlaceholderRange(offset=offset, length=length)
        features.append(_Feature(None, "image", name, place, mm_hash=name))
        features[-1].picture = meaning[offset] = picture
    return {"mm_features": features, "meaning": meaning}


def with_encoder(settings=None, role="ec_both", cache_rows=200):
    """A `core_class` for Sim. Without settings, it has no encoder-cache connector."""

    def core_class(config, _, log_stats):
        if settings:
            config.ec_transfer_config = ECTransferConfig(
                ec_connector="KVPoolECConnector", ec_role=role, ec_connector_extra_config=settings
            )
        core = SteppedCore(config, EncodingExecutor, log_stats)
        core.scheduler.encoder_cache_manager = EncoderCacheManager(cache_rows)
        core.scheduler.max_num_encoder_input_tokens = cache_rows
        return core

    return core_class


class EncodingExecutor(SimExecutor):
    def _init_executor(self):
        super()._init_executor()
        self.sim.encoded = []
        self.glues = []
        for worker in self.workers if self.vllm_config.ec_transfer_config else ():
            connector = ECConnectorFactory.create_connector(worker.config, ECConnectorRole.WORKER)
            ec_transfer_state._EC_CONNECTOR_AGENT = connector
            self.glues.append(ActiveECConnector(worker.config, {}))
            ec_transfer_state._EC_CONNECTOR_AGENT = None

    def collective_rpc(self, method, timeout=None, args=(), kwargs=None, non_block=False):
        if not callable(method):
            return super().collective_rpc(method, timeout, args, kwargs, non_block)
        if method.__module__.startswith("vllm"):  # It measures the width of an output.
            return [{"image": _WIDTH}]
        ranks = [SimpleNamespace(vllm_config=w.config, get_model=w.get_model) for w in self.workers]
        return [method(rank, *args) for rank in ranks]

    def execute_model(self, output, non_block=False):
        requests = self.sim.core.scheduler.requests
        fresh = [
            requests[request_id].mm_features[index]
            for request_id, indexes in output.scheduled_encoder_inputs.items()
            for index in indexes
        ]
        self.sim.encoded += [item.picture for item in fresh]
        for glue in self.glues:
            cache = glue.encoder_cache
            for name in output.free_encoder_mm_hashes:
                cache.pop(name, None)
            if not output.total_num_scheduled_tokens:  # As in the V1 runner.
                continue
            metadata = pickle.loads(pickle.dumps(output.ec_connector_metadata))
            step = SimpleNamespace(ec_connector_metadata=metadata, finished_req_ids=set())
            with glue.maybe_get_output(step):
                cache.update({item.identifier: self._encode(item) for item in fresh})
            for request_id, count in output.num_scheduled_tokens.items():
                end = requests[request_id].num_computed_tokens
                for item in requests[request_id].mm_features:
                    if end - count - item.mm_position.length < item.mm_position.offset < end:
                        assert torch.equal(cache[item.identifier], self._encode(item))
        return super().execute_model(output, non_block)

    def reset_encoder_cache(self):
        for glue in self.glues:
            glue.encoder_cache.clear()

    def shutdown(self):
        for glue in self.glues:
            glue.ec_connector.shutdown()
        super().shutdown()

    def _encode(self, item):
        seed = zlib.crc32(f"{item.picture} {self.workers[0].model.weight[0].item()}".encode())
        generator = torch.Generator().manual_seed(seed)
        return torch.randn(item.mm_position.length, _WIDTH, generator=generator).bfloat16()
