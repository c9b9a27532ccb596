"""Starts a process for vLLM by forking one that has imported it, which saves half a minute."""

import gc
import multiprocessing
import os

# Importing these starts no engine, loads no plugin and computes nothing, so a fork is safe.
_PRELOADED = [
    "vllm.entrypoints.llm",
    "vllm.entrypoints.cli.serve",
    "vllm.v1.worker.cpu_worker",
    "vllm.model_executor.models.llama",
]


def start(function, *arguments, env, afresh=False):
    """Calls a module-level function in a new process group, with more environment variables.

    With `afresh`, that process and any that vLLM starts each import vLLM themselves.
    """
    context = multiprocessing.get_context("spawn" if afresh else "forkserver")
    context.set_forkserver_preload(_PRELOADED)
    process = context.Process(target=_run, args=(function, arguments, os.environ | env, afresh))
    process.start()
    return process


def _run(function, arguments, env, afresh):
    os.setpgrp()
    os.environ.update(env)
    if not afresh:
        _adapt_to_fork()
    function(*arguments)


def _adapt_to_fork():
    import torch
    from vllm.model_executor.models import registry
    from vllm.utils import system_utils

    gc.freeze()  # vLLM collects garbage several times as it starts, and no module is any.
    torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))  # torch has read it already.
    torch.compiler.set_stance("force_eager")  # Even an eager engine compiles a few functions.
    # vLLM would inspect each new architecture in a new process.
    registry._run_in_subprocess = lambda inspect: inspect()
    # On a CPU it insists on spawning its core and its workers, so as to bind their threads to
    # cores. These engines bind none.
    system_utils._maybe_force_spawn = lambda: os.environ.update(VLLM_WORKER_MULTIPROC_METHOD="fork")
