"""`vllm serve`, with the command line that an operator gives it."""

import json
import runpy
import sys
import urllib.request

from support.direct_http import open_url
from support.pool import free_port, read_samples, wait_until
from support.vllm import processes
from support.vllm.engine import BLOCK, MODEL


class Server:
    """With `afresh`, each of its processes imports vLLM itself, which is slow."""

    def __init__(self, transfer_config, env=None, flags=(), afresh=False):
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        command = ["vllm", "serve", MODEL]
        command += f"--host 127.0.0.1 --port {port} --dtype float32 --enforce-eager".split()
        command += f"--max-model-len 4096 --block-size {BLOCK} --kv-cache-memory-bytes 512M".split()
        command += ["--kv-transfer-config", json.dumps(transfer_config)] if transfer_config else []
        command += flags
        threads = {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_NUM_THREADS": "2"}
        self.process = processes.start(_run, command, env=threads | (env or {}), afresh=afresh)

    def __enter__(self):
        try:
            self.wait_until_up()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception):
        self.process.terminate()
        self.process.join(60)
        assert not self.process.is_alive(), "vllm serve did not end"

    def wait_until_up(self):
        wait_until(self._is_up, 300)

    def complete(self, prompt, **options):
        body = {"prompt": prompt, "temperature": 0, "return_token_ids": True, **options}
        return self.post("completions", body)

    def post(self, route, body, headers=None):
        request = urllib.request.Request(
            f"{self.url}/v1/{route}",
            json.dumps({"model": MODEL, **body}).encode(),
            {"Content-Type": "application/json", **(headers or {})},
        )
        return json.load(open_url(request, timeout=300))

    def bench(self, *flags):
        """Runs `vllm bench serve` against it."""
        command = ["vllm", "bench", "serve", "--model", MODEL, "--base-url", self.url, *flags]
        env = {"OMP_NUM_THREADS": "1", "NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}
        process = processes.start(_run, [*command, "--disable-tqdm"], env=env)
        process.join(300)
        process.kill()
        assert process.exitcode == 0

    def metric(self, name, *labels):
        samples = read_samples(open_url(f"{self.url}/metrics").read().decode())
        return sum(x for key, x in samples.items() if key[0] == name and {*labels} <= {*key})

    def _is_up(self):
        assert self.process.is_alive(), "vllm serve ended"
        try:
            return open_url(f"{self.url}/health", timeout=5)
        except OSError:
            return False


def _run(command):
    sys.argv = command
    runpy.run_module("vllm.entrypoints.cli.main", run_name="__main__")
