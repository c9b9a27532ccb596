"""A program that constructs models with vLLM's own code, and writes a blueprint of each.

Its arguments are a folder, and then targets such as "small/gpt-oss 120B" or "whole/gpt-oss 120B".
"""

from support.vllm.families import stand_in_h100

stand_in_h100.install()

import copy
import json
import pickle
import sys
import traceback
from pathlib import Path
from types import SimpleNamespace

import torch
from safetensors.torch import save_file
from vllm import distributed
from vllm.config import KVTransferConfig, VllmConfig, set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.model_loader.utils import get_model_architecture, initialize_model
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.worker.gpu import attn_utils
from vllm.v1.worker.worker_base import WorkerBase

from support.vllm.families.blueprint import Backend, Blueprint
from support.vllm.families.catalog import CHUNK_TOKENS, LONG_PROMPT, MODELS
from support.vllm.families.sized import SIZED


def write_model(folder, settings):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(settings))
    save_file({"norm": torch.ones(8)}, folder / "model.safetensors")
    return str(folder)


def make_config(folder, model, form):
    """The config of `vllm serve` with the connector, and otherwise nearly all its defaults."""
    arguments = copy.deepcopy(model.arguments)
    if model.draft:
        arguments["speculative_config"]["model"] = write_model(folder / "draft", model.draft)
    return EngineArgs(
        model=write_model(
            folder / "model", model.settings | ({} if form == "whole" else model.small)
        ),
        skip_tokenizer_init=True,
        enforce_eager=True,
        max_model_len=LONG_PROMPT + 256,
        max_num_batched_tokens=CHUNK_TOKENS,
        max_num_seqs=4,
        tensor_parallel_size=2 if form == "split" else 1,
        async_scheduling="speculative_config" not in arguments,  # The simulated drafts need this.
        kv_transfer_config=KVTransferConfig(kv_connector="KVPoolConnector", kv_role="kv_both"),
        **arguments,
    ).create_engine_config()


def construct(config, model_config):
    """Returns the names of the layers that this model adds to the config."""
    modules = config.compilation_config.static_forward_context
    before = set(modules)
    get_model_architecture(model_config)  # Its imports must see the real torch.
    with stand_in_h100.constructing(), set_default_torch_dtype(model_config.dtype):
        initialize_model(config, model_config=model_config)
    return set(modules) - before


def blueprint_of(config):
    """Takes the steps of a GPU worker, from loading the model to describing its cache."""
    modules = config.compilation_config.static_forward_context
    construct(config, config.model_config)
    speculation = config.speculative_config
    draft_layers = construct(config, speculation.draft_model_config) if speculation else set()
    for name in draft_layers:
        modules[name].is_draft_layer = True
    current_platform.update_block_size_for_backend(config)

    read_layers = getattr(attn_utils, "get_kv_cache_layer_configs", None)
    layers = (read_layers or attn_utils.get_kv_cache_spec)(config)
    layouts = WorkerBase.get_supported_kv_cache_layouts(SimpleNamespace(vllm_config=config))
    blueprint = Blueprint(config, layers, {}, layouts, draft_layers & set(layers))
    for name, spec in blueprint.specs.items():
        backend = modules[name].get_attn_backend()
        sizes = backend.get_supported_kernel_block_sizes(spec)
        blueprint.backends[name] = Backend(backend.__name__, sizes)
    modules.clear()
    config.model_config.multimodal_config = None  # Or an old scheduler would load a tokenizer.
    return blueprint


def main(root, *targets):
    with set_current_vllm_config(VllmConfig()):
        distributed.init_distributed_environment(1, 0, f"file://{root}/ranks", 0, "gloo")
        distributed.initialize_model_parallel()
    for target in targets:
        form, name = target.split("/")
        folder = Path(root, target)
        try:
            config = make_config(folder, (MODELS | SIZED)[name], form)
            # No constructor talks to another rank, so the first is built as if the others existed.
            distributed.get_tp_group().world_size = config.parallel_config.tensor_parallel_size
            with set_current_vllm_config(config):
                blueprint = blueprint_of(config)
            (folder / "blueprint.pickle").write_bytes(pickle.dumps(blueprint))
        except Exception:  # It fails that model's tests, and no others.
            (folder / "failure.txt").write_text(traceback.format_exc())
    distributed.destroy_model_parallel()
    distributed.destroy_distributed_environment()


if __name__ == "__main__":
    main(*sys.argv[1:])
