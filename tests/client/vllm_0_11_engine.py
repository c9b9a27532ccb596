"""A script in which vLLM 0.11's scheduler and connector glue serve requests, configured for kvpool.

That version cannot read a model with today's transformers, so a stand-in has the model's config.
"""

import pickle
import sys
from types import SimpleNamespace
from unittest import mock

sys.modules["diskcache"] = mock.Mock()  # It is for structured outputs, and later versions drop it.

import torch
import vllm
from vllm import SamplingParams, config
from vllm.distributed.kv_transfer import kv_transfer_state
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole
from vllm.forward_context import set_forward_context
from vllm.plugins import load_general_plugins
from vllm.utils import resolve_obj_by_qualname
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.kv_cache_interface import FullAttentionSpec, KVCacheConfig, KVCacheGroupSpec
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.worker.kv_connector_model_runner_mixin import KVConnectorModelRunnerMixin


def serve(**transfer):
    """Returns the tokens of one request's answer."""
    whole = config.VllmConfig(
        device_config=config.DeviceConfig("cpu"),
        cache_config=config.CacheConfig(block_size=16),
        kv_transfer_config=config.KVTransferConfig(kv_role="kv_both", **transfer),
    )
    whole.model_config = SimpleNamespace(is_encoder_decoder=False, is_multimodal_model=False)
    whole.cache_config.num_gpu_blocks = 10
    group = KVCacheGroupSpec(["layer"], FullAttentionSpec(16, 1, 32, torch.float16))
    scheduler = resolve_obj_by_qualname("kvpool_client.vllm.RecomputeScheduler")(
        vllm_config=whole,
        kv_cache_config=KVCacheConfig(10, [], [group]),
        structured_output_manager=SimpleNamespace(should_advance=lambda request: False),
    )
    assert type(scheduler) is Scheduler
    worker_side = KVConnectorFactory.create_connector(whole, KVConnectorRole.WORKER)
    kv_transfer_state._KV_CONNECTOR_AGENT = worker_side

    request = Request("r", list(range(40)), SamplingParams(max_tokens=2), None, None)
    scheduler.add_request(request)
    while scheduler.has_unfinished_requests():
        step = scheduler.schedule()
        with (
            set_forward_context(None, whole),
            KVConnectorModelRunnerMixin.maybe_get_kv_connector_output(
                pickle.loads(pickle.dumps(step))
            ) as transfers,
        ):
            output = ModelRunnerOutput(["r"], {"r": 0}, [[7]], None, {}, [], transfers)
        scheduler.update_from_output(step, output)
    return list(request.output_token_ids)


if __name__ == "__main__":
    classes = (config.VllmConfig, config.KVTransferConfig)
    before = [dict(vars(each)) for each in classes]
    load_general_plugins()
    assert vllm.__version__ == "0.11.0" and [vars(each) for each in classes] == before
    assert "kvpool_client.vllm" not in sys.modules

    assert serve(kv_connector="KVPoolConnector") == [7, 7]
    del KVConnectorFactory._registry["KVPoolConnector"]  # 0.11 prefers a name to a module's path.
    by_path = {"kv_connector": "KVPoolConnector", "kv_connector_module_path": "kvpool_client.vllm"}
    assert serve(**by_path, kv_connector_extra_config={"try_untested_vllm": True}) == [7, 7]
