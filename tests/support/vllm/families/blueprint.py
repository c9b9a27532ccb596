"""What vLLM makes of a model on a GPU, less the model itself, and how a test obtains it."""

import os
import pickle
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pytest

_TESTS = Path(__file__).parents[3]


@dataclass(frozen=True)
class Backend:
    """What an engine asks a layer's attention backend."""

    name: str  # Of its class.
    kernel_block_sizes: list


@dataclass
class Blueprint:
    """All that an engine core learns from a rank that has loaded a model."""

    config: Any  # The VllmConfig, after vLLM has aligned its block sizes.
    layers: dict  # By name, each layer's KVCacheLayerConfig, or before vLLM 0.35 its spec.
    backends: dict[str, Backend]  # By layer name.
    layouts: list[str]
    draft_layers: set[str]

    @property
    def specs(self):
        return {name: getattr(layer, "spec", layer) for name, layer in self.layers.items()}

    def take_prefill_checkpoints(self, alignment):
        """Makes Mamba layers take checkpoints in the middle of a step, at multiples of this.

        Mamba2's do that, and from vLLM 0.33 so do Qwen3.5's. But vLLM gives those an alignment of a
        whole block unless it has `prefix_match_unit` when it builds the model.
        """
        changes = {"num_prefill_checkpoint_blocks": 1, "prefill_checkpoint_alignment": alignment}
        for name, spec in self.specs.items():
            if not hasattr(spec, "mamba_type"):
                continue
            if (layer := self.layers[name]) is spec:
                self.layers[name] = replace(spec, **changes)
            else:
                manager_config = layer.manager_config.replace_params(**changes)
                self.layers[name] = replace(layer, manager_config=manager_config)


class Blueprints:
    """Builds models of the catalog, all in one child process, since importing vLLM is slow."""

    def __init__(self, folder, **names_by_form):
        """Builds the models that are named for each form.

        A "small" one has few layers, a "split" one is the same at TP=2, and a "whole" one has its
        real size.
        """
        self._folder = folder
        targets = [f"{form}/{name}" for form, names in names_by_form.items() for name in names]
        paths = filter(None, [os.environ.get("PYTHONPATH"), str(_TESTS)])
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(paths),
            "VLLM_CACHE_ROOT": str(folder / "cache"),  # The real one must not learn of the H100.
            "VLLM_LOGGING_LEVEL": "ERROR",
            "VLLM_HOST_IP": "127.0.0.1",
            "GLOO_SOCKET_IFNAME": "lo",
            "HF_HUB_OFFLINE": "1",
        }
        command = [sys.executable, "-m", "support.vllm.families.build", folder, *targets]
        subprocess.run(command, env=environment, check=True)

    def small(self, name):
        return self._read(f"small/{name}")

    def split(self, name):
        return self._read(f"split/{name}")

    def whole(self, name):
        return self._read(f"whole/{name}")

    def _read(self, target):
        """Each call gives a new copy, since an engine changes its config."""
        failure = self._folder / target / "failure.txt"
        if failure.exists():
            pytest.fail(f"vLLM did not build {target}:\n{failure.read_text()}", pytrace=False)
        return pickle.loads((self._folder / target / "blueprint.pickle").read_bytes())
