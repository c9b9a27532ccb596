"""The command `kvpool demo`, in which one vLLM engine saves a prompt's KV and another loads it."""

import argparse
import contextlib
import importlib.util
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kvpool_client._common.config.sources import environment_without_settings
from kvpool_client._common.errors import ConfigError
from kvpool_server.commands.support.flags import Commands
from kvpool_server.demo.environment import python_with_cpu_vllm

_DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def add_to(commands: Commands) -> None:
    text = "Run a pool and two vLLM engines: one prefills a prompt, and the other reuses it."
    parser = commands.add_parser("demo", help=text, description=text)
    parser.add_argument(
        "--model", default=_DEFAULT_MODEL, help=f"a small model (default {_DEFAULT_MODEL})"
    )
    parser.set_defaults(run=_run)


def _run(options: argparse.Namespace) -> int:
    python = sys.executable if importlib.util.find_spec("vllm") else python_with_cpu_vllm()
    with tempfile.TemporaryDirectory() as folder, _running_pool(folder) as master:
        print(f"A pool listens on {master}. Engine A is starting, to prefill a prompt.", flush=True)
        cold = _run_engine(python, options.model, master, Path(folder))
        print("Engine A has exited. Engine B is starting, to answer the same prompt.", flush=True)
        warm = _run_engine(python, options.model, master, Path(folder))
    outputs_match = cold["tokens"] == warm["tokens"]
    if outputs_match:
        verdict = f"Outputs match: {warm['text']!r}"
    else:
        verdict = f"Outputs DIFFER: {cold['text']!r} and {warm['text']!r}"
    print(
        f"\nPrompt: {cold['prompt_tokens']:,} tokens, on {options.model}",
        f"Engine A, cold:          first token in {cold['first_token_s']:.3f} s, "
        f"{len(cold['dumped_blocks'])} blocks dumped",
        f"Engine B, from the pool: first token in {warm['first_token_s']:.3f} s, "
        f"{warm['loaded_tokens'] // warm['block_size']} blocks loaded "
        f"({warm['loaded_tokens']:,} tokens)",
        f"Speed-up: {cold['first_token_s'] / warm['first_token_s']:.1f} times",
        verdict,
        sep="\n",
    )
    return 0 if outputs_match and warm["loaded_tokens"] else 1


@contextlib.contextmanager
def _running_pool(folder: str) -> Iterator[str]:
    """Run `kvpool serve` as a child process, and yield its master's address."""
    command = [sys.executable, "-m", "kvpool_server", "serve", f"--parent-pid={os.getpid()}"]
    command += ["--listen=127.0.0.1:0", "--metrics-listen=127.0.0.1:0", f"--socket-dir={folder}"]
    environment = environment_without_settings()
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=environment
    ) as pool:
        try:
            line = ""
            for line in pool.stdout or ():
                if found := re.search(r"master listens on (\S+),", line):
                    yield found[1]
                    return
            raise ConfigError(f"the demo's pool did not start: {line.strip()}")
        finally:
            pool.terminate()


def _run_engine(python: str, model: str, master: str, folder: Path) -> dict[str, Any]:
    """Answer the demo's prompt in a new vLLM process, and return what that measured."""
    result_file = folder / "result.json"
    result_file.unlink(missing_ok=True)
    command = [python, "-m", "kvpool_server.demo.engine", model, master, str(result_file)]
    environment = environment_without_settings()
    ran = subprocess.run(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=environment
    )
    if not result_file.exists():
        last_lines = "\n".join(ran.stdout.splitlines()[-8:])
        raise ConfigError(f"vLLM could not serve {model!r}. Its log ends:\n{last_lines}")
    result: dict[str, Any] = json.loads(result_file.read_text())
    return result
