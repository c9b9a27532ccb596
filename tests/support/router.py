"""Runs `kvpool route` in a subprocess, and sends requests with the official OpenAI client."""

import select
import subprocess
import sys

import anthropic
import openai

from .pool import KVPOOL, read_samples

# On a busy machine, a healthy pool or engine can miss the router's default timeouts.
_KVPOOL_WITH_LONG_TIMEOUTS = """
import functools
from kvpool_server.commands import route
route.run = functools.partial(route.run, master_timeout_s=20, scoring_timeout_s=20)
"""
_WITH_LESS_MEMORY = """
from kvpool_server.route import server
from kvpool_server.route.bodies.uploads import BodyLimits
limits = BodyLimits({0}, {0})
server.UploadRules = functools.partial(server.UploadRules, limits, limits, max_wait_s=2)
"""


class Router:
    """A router process. `client` is an OpenAI client for it, and `http` a plain one."""

    def __init__(self, pool, engines, *flags, prefill=(), long_timeouts=True, body_bytes=None):
        script = _KVPOOL_WITH_LONG_TIMEOUTS
        script += _WITH_LESS_MEMORY.format(body_bytes) if body_bytes else ""
        script += "import kvpool_server.__main__"
        kvpool = [sys.executable, "-c", script] if long_timeouts else KVPOOL
        command = [*kvpool, "route", "--master", pool.address, "--listen", "127.0.0.1:0", *flags]
        command += [f"--engine={engine.url}" for engine in engines]
        command += [f"--prefill={engine.url}" for engine in prefill]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
        assert select.select([self.process.stdout], [], [], 60)[0], "it did not start"
        self.url = self.process.stdout.readline().split()[-1].removesuffix("/v1")
        self.http = openai.DefaultHttpxClient(base_url=self.url, trust_env=False, timeout=120)
        self.client = client_of(self)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.client.close()
        self.http.close()
        self.process.terminate()
        try:
            assert self.process.wait(30) == 0
        finally:
            self.process.kill()
            self.process.stdout.close()

    def health(self):
        return self.http.get("/health").json()

    def metrics(self):
        return read_samples(self.http.get("/metrics").text)

    @property
    def address(self):
        return "127.0.0.1", int(self.url.rpartition(":")[2])


def client_of(server):
    """An OpenAI client for a router or an engine."""
    http = openai.DefaultHttpxClient(trust_env=False)
    url = f"{server.url}/v1"
    return openai.OpenAI(base_url=url, api_key="key", max_retries=0, timeout=120, http_client=http)


def anthropic_client_of(server):
    http = anthropic.DefaultHttpxClient(trust_env=False)
    options = {"api_key": "key", "max_retries": 0, "timeout": 120, "http_client": http}
    return anthropic.Anthropic(base_url=server.url, **options)


def ask(client, prompt, *, model="model", stream=False, extra=None, **options):
    """Send a completion for text or token ids, or a chat for messages.

    Returns what a user would see of the response, and the URL of the engine that began it.
    """
    is_chat = isinstance(prompt[0], dict)
    api = (client.chat if is_chat else client).completions.with_raw_response
    options |= {"messages" if is_chat else "prompt": prompt}
    if stream:
        options |= {"stream": True, "stream_options": {"include_usage": True}}
    response = api.create(model=model, extra_body=extra, **options)
    documents = list(response.parse()) if stream else [response.parse()]
    choices = [choice for document in documents for choice in document.choices]
    parts = [choice.delta if stream else choice.message for choice in choices if is_chat]
    (usage,) = (document.usage for document in documents if document.usage)
    assert len({(document.id, document.created) for document in documents}) == 1
    answer = {
        "text": "".join([p.content or "" for p in parts] if is_chat else [c.text for c in choices]),
        "roles": [part.role for part in parts if part.role],
        "endings": [(c.finish_reason, c.stop_reason) for c in choices if c.finish_reason],
        "token_ids": [id_ for c in choices for id_ in getattr(c, "token_ids", None) or ()],
        "prompts": [p for x in documents + choices if (p := getattr(x, "prompt_token_ids", None))],
        "usage": (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens),
    }
    return answer, response.headers.get("x-kvpool-engine")


def user_message(text):
    return {"role": "user", "content": text}
