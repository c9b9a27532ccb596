"""What installing kvpool does to a supported vLLM. Plugins load once, so it takes a new process."""

import subprocess
import sys

import pytest
from support.vllm.sim import write_model

pytestmark = pytest.mark.slow

FRONT_END = """
import sys
from vllm.config import ECTransferConfig, KVTransferConfig, ModelConfig, VllmConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.multimodal.processing.inputs import ProcessorInputs
from vllm.platforms import current_platform

type(current_platform).check_and_update_config = lambda *_: None  # It looks for kernels.

def configure(**transfer):
    options = {"skip_tokenizer_init": True, "max_model_len": 400, "enforce_eager": True}
    # With this flag and no CUDA graphs, vLLM's config has no reason to import a KV connector.
    options["disable_hybrid_kv_cache_manager"] = True
    EngineArgs(sys.argv[1], **transfer, **options).create_engine_config()

def kv(name, **extra):
    return {"kv_connector": name, "kv_role": "kv_both", "kv_connector_extra_config": extra}

# As a caller of LLM(...) makes them: before EngineArgs loads the plugins.
encoder = ECTransferConfig(ec_connector="KVPoolECConnector", ec_role="ec_both")
producer = ECTransferConfig(ec_connector="KVPoolECConnector", ec_role="ec_producer")
alone = KVTransferConfig(**kv("KVPoolConnector"))
nested = KVTransferConfig(**kv("MultiConnector", connectors=[kv("KVPoolConnector")]))
other_ec = ECTransferConfig(ec_connector="ECExampleConnector", ec_role="ec_consumer")
other_kv = KVTransferConfig(**kv("ExampleConnector"))
post_init, get_mm_hashes = VllmConfig.__post_init__, ProcessorInputs.get_mm_hashes

configure()
configure(ec_transfer_config=other_ec, kv_transfer_config=other_kv)
assert "kvpool_client._plugin" in sys.modules and "kvpool_client.vllm" not in sys.modules
assert VllmConfig.__post_init__ is post_init and ProcessorInputs.get_mm_hashes is get_mm_hashes

for transfer in (
    {"ec_transfer_config": encoder}, {"kv_transfer_config": alone}, {"kv_transfer_config": nested}
):
    configure(**transfer)
    assert ProcessorInputs.get_mm_hashes.__wrapped__ is get_mm_hashes, transfer
    ProcessorInputs.get_mm_hashes = get_mm_hashes
    del sys.modules["kvpool_client.vllm"]
assert (encoder.is_encode_only, producer.is_encode_only) == (False, True)
assert (nested.has_connector("KVPoolConnector"), nested.has_connector("Other")) == (True, False)
"""


def test_a_front_end_marks_uuids_only_if_it_uses_one_of_the_connectors(tmp_path):
    command = [sys.executable, "-c", FRONT_END, write_model(tmp_path / "model")]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
