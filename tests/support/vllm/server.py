"""`vllm serve`, as an operator starts it."""

import json
import os
import subprocess
import sys
import urllib.request

from support.pool import free_port, read_samples, wait_until
from support.vllm.engine import BLOCK, MODEL


class Server:
    def __init__(self, transfer_config, env=None, flags=()):
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", MODEL]
        command += f"--host 127.0.0.1 --port {port} --dtype float32 --enforce-eager".split()
        command += f"--max-model-len 4096 --block-size {BLOCK} --kv-cache-memory-bytes 512M".split()
        command += ["--kv-transfer-config", json.dumps(transfer_config)] if transfer_config else []
        command += flags
        threads = {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_NUM_THREADS": "2"}
        self.process = subprocess.Popen(command, env=os.environ | threads | (env or {}))

    def __enter__(self):
        try:
            wait_until(self._is_up, 300)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception):
        self.process.terminate()
        self.process.wait(60)

    def complete(self, prompt, **options):
        body = {"prompt": prompt, "temperature": 0, "return_token_ids": True, **options}
        request = urllib.request.Request(
            f"{self.url}/v1/completions",
            json.dumps(body).encode(),
            {"Content-Type": "application/json"},
        )
        return json.load(self._opener.open(request, timeout=300))

    def metric(self, name, *labels):
        samples = read_samples(self._opener.open(f"{self.url}/metrics").read().decode())
        return sum(x for key, x in samples.items() if key[0] == name and {*labels} <= {*key})

    def _is_up(self):
        assert self.process.poll() is None, "vllm serve ended"
        try:
            return self._opener.open(f"{self.url}/health", timeout=5)
        except OSError:
            return False
