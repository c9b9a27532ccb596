"""What installing kvpool does to a supported vLLM. Plugins load once, so it takes a new process."""

import subprocess
import sys

import pytest
from support.vllm.sim import write_model

pytestmark = pytest.mark.slow

FRONT_END = """
import sys
from vllm.config import ECTransferConfig, VllmConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.multimodal.processing.inputs import ProcessorInputs
from vllm.platforms import current_platform

type(current_platform).check_and_update_config = lambda *_: None  # It looks for kernels.

def configure(transfer):
    options = {"skip_tokenizer_init": True, "max_model_len": 400, "enforce_eager": True}
    EngineArgs(sys.argv[1], ec_transfer_config=transfer, **options).create_engine_config()

# As a caller of LLM(...) makes them: before EngineArgs loads the plugins.
ours = ECTransferConfig(ec_connector="KVPoolECConnector", ec_role="ec_both")
other = ECTransferConfig(ec_connector="ECExampleConnector", ec_role="ec_consumer")
producer = ECTransferConfig(ec_connector="KVPoolECConnector", ec_role="ec_producer")
post_init, get_mm_hashes = VllmConfig.__post_init__, ProcessorInputs.get_mm_hashes

configure(None)
configure(other)
assert "kvpool_client._plugin" in sys.modules and "kvpool_client.vllm" not in sys.modules
assert VllmConfig.__post_init__ is post_init and ProcessorInputs.get_mm_hashes is get_mm_hashes

configure(ours)
assert ProcessorInputs.get_mm_hashes.__wrapped__ is get_mm_hashes
assert (ours.is_encode_only, producer.is_encode_only) == (False, True)
"""


def test_a_front_end_marks_uuids_only_if_it_uses_the_encoder_cache_connector(tmp_path):
    command = [sys.executable, "-c", FRONT_END, write_model(tmp_path / "model")]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
