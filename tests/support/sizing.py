"""Traffic for the tests of sizing, and a `kvpool capture` that runs beside it."""

import contextlib
import json
import random
import signal
import subprocess

from support.pool import KVPOOL, run_kvpool

# A model of 1,024 bytes a token.
DENSE = {
    "model_type": "llama",
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "hidden_size": 256,
}


def write_model(folder, settings):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(settings))
    return folder


def chat_prompts(count, conversations, seed=0):
    """Prompts as lists of block numbers. Each grows by a turn, and a long one starts again."""
    rng, numbers = random.Random(seed), iter(range(2, 1 << 30))
    live = [[0, 1] for _ in range(conversations)]
    for _ in range(count):
        at = int(conversations * rng.random() ** 2)
        if len(live[at]) > 20:
            live[at] = [0, 1]
        if len(live[at]) == 2 or rng.random() < 0.7:  # Otherwise the same prompt is sent again.
            live[at] = live[at] + [next(numbers) for _ in range(rng.randint(1, 4))]
        yield live[at]


@contextlib.contextmanager
def capturing(master, path, exit_code=0):
    """Captures for as long as the context lasts. The yielded process then has `errors`."""
    command = [*KVPOOL, "capture", "--seconds", "500", path, "--master", master.address]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert "Capturing" in process.stderr.readline()
            yield process
        finally:
            process.send_signal(signal.SIGTERM)
            process.errors = process.stderr.read()
    assert process.returncode == exit_code, process.errors


def plan(model, trace, *flags):
    """The document that `kvpool plan --json` prints. It must give no warning."""
    result = run_kvpool("plan", model, "--trace", trace, "--json", *flags)
    assert result.returncode == 0 and "kvpool:" not in result.stderr, result.stderr
    return json.loads(result.stdout)
