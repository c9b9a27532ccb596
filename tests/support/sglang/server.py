"""A real SGLang HTTP server on the CPU, in processes of its own."""

import contextlib
import json
import os
import secrets
import shlex
import signal
import subprocess
import time
import urllib.request

from support.direct_http import open_url
from support.pool import free_port
from support.sglang import environment

ALTER_KV_IF = "ALTER_KV_IF_THIS_EXISTS"  # A variable that names a file. See on_cpu.py.
PAGE = 16
_ADMIN_KEY = secrets.token_hex(16)  # Without one, SGLang allows no update of the weights.
_FLAGS = f"""
    --admin-api-key {_ADMIN_KEY}
    --host 127.0.0.1 --device cpu --dtype float32 --attention-backend torch_native
    --grammar-backend none --disable-overlap-schedule --skip-server-warmup --sleep-on-idle
    --mem-fraction-static 0.9 --max-total-tokens 4096 --context-length 4000 --page-size {PAGE}
    --hicache-ratio 2 --hicache-io-backend direct --hicache-mem-layout page_first_direct
    --hicache-storage-prefetch-policy wait_complete
"""


class Server:
    """It starts at once, and `wait_until_ready` waits for it, so several can start together."""

    def __init__(self, model, flags, log, env=None, module="support.sglang.on_cpu"):
        port = free_port()
        self._url, self._log = f"http://127.0.0.1:{port}", log
        command = [environment.python(), "-m", module, "--model-path", model, "--port", port]
        with open(log, "w") as output:
            self.process = subprocess.Popen(
                [*map(str, command), *_FLAGS.split(), *flags],
                env=environment.variables() | (env or {}),
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.kill()

    def kill(self):
        if self.process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()

    def log(self):
        return self._log.read_text()

    def wait_until_ready(self, timeout_s=400):
        deadline = time.monotonic() + timeout_s
        while "ready to roll" not in self.log():
            assert self.process.poll() is None, self.log()[-5000:]
            assert time.monotonic() < deadline, self.log()[-5000:]
            time.sleep(0.1)
        return self

    def post(self, path, **body):
        """Returns the reply's text. Raises HTTPError for a status of 400 or more."""
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {_ADMIN_KEY}"}
        request = urllib.request.Request(self._url + path, json.dumps(body).encode(), headers)
        with open_url(request, timeout=200) as reply:
            return reply.read().decode()

    def generate(self, prompt, new_tokens=8, **more):
        """Returns a Generation. The prompt is text or token ids."""
        sampling = {"temperature": 0, "max_new_tokens": new_tokens, "ignore_eos": True}
        given = {"text" if isinstance(prompt, str) else "input_ids": prompt}
        reply = self.post(
            "/generate", **given, sampling_params=sampling, return_logprob=True, **more
        )
        return Generation(json.loads(reply))

    def flush(self):
        """Waits for the engine's saves, and then empties its own caches."""
        self.post("/flush_cache?timeout=60")


class Generation:
    """What a server answered to one request."""

    def __init__(self, reply):
        details = reply["meta_info"]
        self.id, self.tokens = details["id"], reply["output_ids"]
        self.logprobs = [logprob for logprob, *_ in details["output_token_logprobs"]]
        self.prompt_tokens = details["prompt_tokens"]
        self.loaded_tokens = (details.get("cached_tokens_details") or {}).get("storage") or 0


def kvpool_flags(master, **settings):
    """The flags that `kvpool serve` printed, with more settings in their extra config."""
    line = next(line for line in master.banner.splitlines() if "--hicache" in line)
    *flags, extra_config = shlex.split(line)
    return [*flags, json.dumps(json.loads(extra_config) | settings)]
