"""Runs one of the demo's two vLLM engines, which answers one long prompt and exits.

The arguments are the model, the master's address, and the file to write the result to as JSON.
"""

import json
import os
import sys
import time
from pathlib import Path
from typing import Any

from kvpool_client._common.protocol.constants import REPORT_KEY

_ANSWER_TOKENS = 24


def main(model: str, master: str, result_file: str) -> None:
    from vllm import LLM
    from vllm.platforms import current_platform

    llm = LLM(
        model,
        dtype="float32" if current_platform.is_cpu() else "auto",
        enforce_eager=True,
        max_model_len=4096,
        kv_cache_memory_bytes=1 << 30,
        kv_transfer_config={
            "kv_connector": "KVPoolConnector",
            "kv_role": "kv_both",
            "kv_connector_extra_config": {"master": master},
        },
    )
    _answer(llm.llm_engine, "warm-up", "Hello")
    facts = " ".join(f"Box {n} holds {n * 37 % 89 + 10} coins." for n in range(1, 198))
    result = _answer(llm.llm_engine, "demo", f"{facts} To repeat the start of the list: Box 1")
    Path(result_file).write_text(json.dumps(result))
    llm.llm_engine.engine_core.shutdown()


def _answer(engine: Any, request_id: str, prompt: str) -> dict[str, Any]:
    """Runs one request, and returns its time to first token, its output and its dump report."""
    from vllm import SamplingParams

    sampling = SamplingParams(temperature=0, max_tokens=_ANSWER_TOKENS, ignore_eos=True)
    started = time.perf_counter()
    engine.add_request(request_id, prompt, sampling)
    outputs: list[Any] = []
    first_token_s = 0.0
    while engine.has_unfinished_requests():
        new_outputs = engine.step()
        if new_outputs and not outputs:
            first_token_s = time.perf_counter() - started
        outputs += new_outputs
    last = outputs[-1]
    return {
        "first_token_s": first_token_s,
        "prompt_tokens": len(last.prompt_token_ids),
        "tokens": list(last.outputs[0].token_ids),
        "text": last.outputs[0].text,
        "block_size": engine.vllm_config.cache_config.block_size,
        **last.kv_transfer_params[REPORT_KEY],
    }


if __name__ == "__main__":
    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1")
    os.environ.update(VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
    os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")
    os.environ.setdefault("OMP_NUM_THREADS", str(min(8, len(os.sched_getaffinity(0)))))
    main(*sys.argv[1:])
