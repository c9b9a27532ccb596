"""A real vLLM engine on the CPU, in a process of its own."""

import contextlib
import multiprocessing
import os
import random
import signal
import traceback

from support.vllm import processes

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BLOCK = 32


def transfer_config(pool, role="kv_both", **extra):
    settings = {"master": pool.address, "lookup_timeout_s": 2, **extra}
    return {
        "kv_connector": "KVPoolConnector",
        "kv_role": role,
        "kv_connector_extra_config": settings,
    }


def story(seed, facts):
    """A prompt whose greedy continuation depends on its beginning. About 12 tokens a fact."""
    rng = random.Random(seed)
    things = ["lamp", "boat", "clock", "kite", "drum", "map", "coin", "rope", "bell", "key"]
    lines = [
        f"Box {number} holds {rng.randrange(10, 99)} {rng.choice(things)}s."
        for number in range(1, facts + 1)
    ]
    return f"List {seed}. {' '.join(lines)} Here is the list again. List {seed}. Box 1 holds"


class Engine:
    """`run(function, ...)` calls a module-level function there, with the LLM first.

    With `on_gpu`, kvpool sees the KV cache as memory of the stand-in GPU. That needs the engine and
    its one rank in a single process. With `afresh`, it starts slowly, as it does for a user.
    """

    def __init__(self, *, in_process=True, on_gpu=False, afresh=False, env=None, **arguments):
        self._pipe, theirs = multiprocessing.Pipe()
        ranks = arguments.get("tensor_parallel_size", 1)
        env = {
            "VLLM_ENABLE_V1_MULTIPROCESSING": "0" if in_process else "1",
            "VLLM_CPU_OMP_THREADS_BIND": "nobind",
            "OMP_NUM_THREADS": "2" if ranks == 1 else "1",
            "VLLM_ALLOW_INSECURE_SERIALIZATION": "1",
            **(env or {}),
        }
        self._process = processes.start(_serve, theirs, on_gpu, arguments, env=env, afresh=afresh)
        theirs.close()

    def __enter__(self):
        self._receive()
        return self

    def __exit__(self, *exception):
        """vLLM takes many seconds to end by itself."""
        self._process.kill()
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.join()
        self._pipe.close()

    def start(self, function, *arguments, **keywords):
        self._pipe.send((function, arguments, keywords))
        return self._receive

    def run(self, function, *arguments, **keywords):
        return self.start(function, *arguments, **keywords)()

    def generate(self, prompts, **sampling):
        return self.run(generate, prompts, **sampling)

    def forget(self):
        assert self.run(reset_prefix_cache)

    def _receive(self):
        assert self._pipe.poll(400), "the engine hangs"
        result, error = self._pipe.recv()
        assert not error, error
        return result


@contextlib.contextmanager
def together(*engines):
    """They start side by side."""
    with contextlib.ExitStack() as stack:
        yield [engine.__enter__() for engine in [*map(stack.push, engines)]]


def generate(llm, prompts, max_tokens=12, **sampling):
    from vllm import SamplingParams

    parameters = SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True, **sampling)
    return [
        {
            "id": output.request_id,
            "prompt": output.prompt_token_ids,
            "tokens": list(output.outputs[0].token_ids),
            **(output.kv_transfer_params or {}).get("kvpool", {}),
        }
        for output in llm.generate(prompts, parameters, use_tqdm=False)
    ]


def reset_prefix_cache(llm):
    return llm.reset_prefix_cache()


def tokens(results):
    return [result["tokens"] for result in results]


def _serve(pipe, on_gpu, arguments):
    with contextlib.ExitStack() as stack:
        if on_gpu:
            from support.cuda_stand_in.gpu import tensors_on_gpu

            stack.enter_context(tensors_on_gpu())
        _answer_calls(pipe, arguments)


def _answer_calls(pipe, arguments):
    from vllm import LLM

    defaults = {
        "model": MODEL,
        "dtype": "float32",
        "enforce_eager": True,
        "max_model_len": 4096,
        "block_size": BLOCK,
        "kv_cache_memory_bytes": 512 << 20,
    }
    llm = LLM(**(defaults | arguments))
    pipe.send((None, None))
    while True:
        try:
            function, arguments, keywords = pipe.recv()
        except EOFError:
            return llm.llm_engine.engine_core.shutdown()
        try:
            pipe.send((function(llm, *arguments, **keywords), None))
        except Exception:
            pipe.send((None, traceback.format_exc()))
