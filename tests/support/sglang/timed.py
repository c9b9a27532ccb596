"""SGLang's server on a CPU, which logs how long each lookup and each load of any backend takes."""

import time

from support.sglang import on_cpu

# isort: split
from sglang.srt.mem_cache.hybrid_cache.hybrid_cache_controller import HybridCacheController

from kvpool_client._common.system.patching import wrap


def _timed(call):
    started_s = time.perf_counter()
    result = call()
    print(f"timed {call.func.__name__} {time.perf_counter() - started_s}", flush=True)
    return result


wrap(HybridCacheController, "_storage_hit_query", _timed)
wrap(HybridCacheController, "_page_transfer", _timed)

if __name__ == "__main__":
    on_cpu.serve()
