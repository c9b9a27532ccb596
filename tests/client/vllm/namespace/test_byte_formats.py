"""Engines whose blocks have one size but different byte formats must not share them."""

import ast
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from support.vllm.sim import prompt
from support.wheels import sources_of
from vllm import envs
from vllm.model_executor.layers.mamba.mamba_utils import get_conv_state_layout
from vllm.platforms import current_platform

from kvpool_client._common.protocol.encoder_keys import encoder_keys
from kvpool_client._common.protocol.keys import make_namespace
from kvpool_client._engine.block_format import BlockFormat
from kvpool_client.vllm._namespace import encoding, model
from kvpool_client.vllm._worker.pages import Pages

pytestmark = pytest.mark.slow

TOKENS = prompt(0, 65)
F16, BF16 = torch.float16, torch.bfloat16
MI300 = {"fp8": torch.float8_e4m3fnuz, "rocm": True}
GPU = {"device": "cuda"}
FP8 = {"cache_dtype": "fp8"}
TURBOQUANT = GPU | {"cache_dtype": "turboquant_k8v4"}
MLA = {"layers": ["mla", "mla"]}
SPARSE_MLA = GPU | {"layers": ["mla", "indexer"]}
HYBRID = {"layers": ["full", "mamba"]}


def states(conv=F16, ssm=F16, conv_shape=(4, 256)):
    return HYBRID | {"states": [(conv_shape, conv), ((2, 16, 32), ssm)]}


def ascend_mla(enable_kv_nz):
    impl = {"enable_kv_nz": enable_kv_nz}
    return MLA | {"device": "npu", "backend": "AscendMLABackend", "impl": impl}


def aiter(is_shuffled):
    impl = {"_shuffle_kv_layout": is_shuffled}
    return GPU | {"rocm": True, "backend": "RocmAiterUnifiedAttentionBackend", "impl": impl}


def forget_variables():
    """vLLM reads its environment once in a process."""
    envs.disable_envs_cache()
    get_conv_state_layout.cache_clear()


@pytest.fixture
def engine_on(engine, monkeypatch):
    """Like `engine`, with options for the platform that its ranks find when they start."""

    def engine_on(
        fp8=torch.float8_e4m3fn, capability=(9, 0), conv_layout="SD", rocm=False, **options
    ):
        monkeypatch.setenv("VLLM_SSM_CONV_STATE_LAYOUT", conv_layout)
        forget_variables()
        with (
            mock.patch.object(type(current_platform), "fp8_dtype", return_value=fp8),
            mock.patch("torch.cuda.get_device_capability", return_value=capability),
            mock.patch.object(encoding, "current_platform", wraps=current_platform) as platform,
        ):
            platform.is_rocm.return_value = rocm
            return engine(**options)

    yield engine_on
    forget_variables()


def namespaces(sim):
    return [each.namespace for each in sim.side._tracker.namespaces]


@pytest.mark.parametrize(
    ("options", "change", "shown"),
    [
        pytest.param(states(), states(ssm=BF16), "bfloat16[2, 16, 32]", id="SSM state dtype"),
        pytest.param(states(), states(conv=BF16), "bfloat16[4, 256]", id="conv state dtype"),
        pytest.param(states(), states(conv_shape=(256, 4)), "[256, 4]", id="state shape"),
        pytest.param(states(), {"conv_layout": "DS"}, "conv layout DS", id="conv layout"),
        pytest.param(GPU | FP8, MI300, "e4m3fnuz", id="fp8"),
        pytest.param(GPU | {"cache_dtype": "fp8_e5m2"}, MI300, "e4m3fnuz", id="fp8_e5m2"),
        pytest.param(
            GPU | {"cache_dtype": "fp8_per_token_head"}, MI300, "e4m3fnuz", id="fp8 with scales"
        ),
        pytest.param(SPARSE_MLA, MI300, "e4m3fnuz", id="fp8 indexer beside 16-bit KV"),
        pytest.param(TURBOQUANT, {"capability": (8, 0)}, "e4b15", id="TurboQuant keys"),
        pytest.param(ascend_mla(False), ascend_mla(True), "enable_kv_nz on", id="NZ order"),
        pytest.param(SPARSE_MLA, {"rocm": True}, "ROCm", id="indexer on MI350"),
        pytest.param(aiter(False), aiter(True), "shuffle on", id="shuffled order"),
    ],
)
def test_only_engines_of_one_byte_format_share(engine_on, options, change, shown):
    engine_on(**options).run(TOKENS)
    others = [engine_on(**options | change) for _ in range(2)]
    assert [other.hit(TOKENS) for other in others] == [0, 64]
    assert engine_on(**options).hit(TOKENS) == 64
    assert shown in namespaces(others[0])[-1].fields["block_format"]


def test_the_log_reports_a_difference_in_a_later_cache_group(engine_on, log):
    for options in (states(), states(ssm=BF16)):
        engine_on(**options).run(TOKENS)
    assert "in cache group '1 state': block_format is " in log.text
    assert "in cache group '0 full'" not in log.text


def test_the_encoder_cache_is_shared_across_byte_formats(engine_on):
    """The router derives the encoder's namespace from an engine's KV namespace."""
    first, second = (namespaces(engine_on(**GPU, **FP8, **gpu))[0] for gpu in ({}, MI300))
    assert first.id != second.id
    assert encoder_keys(first.fields, [])[0].id == encoder_keys(second.fields, [])[0].id


# Blocks that are already in pools were stored under these fields, and under the values of
# block_format below. Do not update them to match the code.
STORED_FIELDS = (
    *("architecture", "attention_backend", "block_size", "cache_group", "cache_prefix", "device"),
    *("draft_model", "dtype", "hash_algorithm", "hash_root", "hash_span", "kv_cache_dtype"),
    *("layout", "model_config", "quantization", "tenant_id", "vllm", "weights"),
)
STORED_BF16 = "8 parts, 16384 bytes, cf8b61358af10486"
STORED_FP8 = "8 parts, 8192 bytes, ad2960584c902f28"


def stored_id(namespace, block_format):
    fields = {name: namespace.fields[name] for name in STORED_FIELDS}
    return make_namespace(fields | {"block_format": block_format}).id


@pytest.mark.parametrize(
    ("options", "stored_format"),
    [
        pytest.param({"dtype": "bfloat16"}, STORED_BF16, id="bf16 on a CPU"),
        pytest.param(GPU | {"dtype": "bfloat16"}, STORED_BF16, id="bf16 on a GPU"),
        pytest.param(GPU | MI300 | {"dtype": "bfloat16"}, STORED_BF16, id="bf16 on MI300"),
        pytest.param({"device": "npu", "dtype": "bfloat16"}, STORED_BF16, id="bf16 on Ascend"),
        pytest.param({"conv_layout": "DS", "dtype": "bfloat16"}, STORED_BF16, id="no conv state"),
        pytest.param(FP8, STORED_FP8, id="fp8 on a CPU"),
        pytest.param(
            GPU | FP8 | {"backend": "FlashAttentionBackend"},
            "8 parts, 8192 bytes, 7b531d993f5b87ca",
            id="fp8 with an NVIDIA backend",
        ),
        pytest.param(
            GPU | MI300 | {"cache_dtype": "int4_per_token_head"},
            "8 parts, 8192 bytes, b7345c8885cd433f",
            id="int4",
        ),
        pytest.param(GPU | MLA, "2 parts, 4096 bytes, d7b8e4c278234c68", id="MLA on a GPU"),
        pytest.param(
            MLA | {"device": "npu", "backend": "AscendSFABackend"},
            "2 parts, 4096 bytes, 71060ae08b2ffe67",
            id="sparse MLA on Ascend",
        ),
        pytest.param(HYBRID, "2 parts, 4096 bytes, ee18922dd833e510", id="a hybrid's attention"),
    ],
)
def test_a_namespace_with_one_possible_format_keeps_its_id(engine_on, options, stored_format):
    namespace = namespaces(engine_on(**options))[0]
    assert namespace.id == stored_id(namespace, stored_format)


@pytest.mark.parametrize(
    ("options", "change", "stored_format"),
    [
        (HYBRID, {"conv_layout": "DS"}, "1 parts, 4096 bytes, 77109c1027321078"),
        (GPU | FP8, MI300, STORED_FP8),
        (SPARSE_MLA, MI300, "2 parts, 3072 bytes, 0e5a2991151ad478"),
        (TURBOQUANT, {"capability": (8, 0)}, "8 parts, 8192 bytes, e31adbb641657415"),
        (ascend_mla(False), ascend_mla(True), "2 parts, 4096 bytes, 7fabdcd3faedf2a1"),
    ],
    ids=["Mamba", "fp8", "indexer", "TurboQuant", "NZ order"],
)
def test_no_engine_reads_stored_blocks_of_unknown_format(engine_on, options, change, stored_format):
    for variant in (options, options | change):
        namespace = namespaces(engine_on(**variant))[-1]
        assert namespace.id != stored_id(namespace, stored_format)


@pytest.mark.parametrize(("conv_shape", "needs_encoding"), [((4, 256), False), ((32, 32), True)])
def test_states_in_typed_tensors_need_an_encoding_only_if_one_is_square(
    engine_on, conv_shape, needs_encoding
):
    """vllm-ascend gives them so."""
    worker = engine_on(**states(conv_shape=conv_shape)).workers[0]
    typed = [torch.zeros(200, *shape, dtype=dtype) for shape, dtype in worker.shape.states]
    caches = worker.caches | {"model.layers.1.attn": typed}
    shares = Pages(worker.config, worker.cache_config, caches).layers[1]
    block_format = BlockFormat.merge({0: shares}).fields()["block_format"]
    assert ("conv layout" in block_format) == needs_encoding


def test_vllm_ascend_keeps_enable_kv_nz_where_the_connector_reads_it():
    """Its attention code needs an NPU to import, so this reads the source."""
    folder = sources_of("vllm-ascend==0.35.0rc1") / "vllm_ascend" / "attention"
    owners = {
        node.name
        for path in folder.rglob("*.py")
        for node in ast.parse(path.read_text()).body
        if isinstance(node, ast.ClassDef) and "self.enable_kv_nz = " in ast.unparse(node)
    }
    assert owners == {"AscendMLAImpl"}


def test_a_shuffled_minimax_cache_is_not_shared(engine_on, monkeypatch):
    options = GPU | {"rocm": True, "backend": "MiniMaxM3SparseBackend"}
    engine_on(**options).run(TOKENS)
    monkeypatch.setenv("VLLM_ROCM_USE_AITER", "1")
    monkeypatch.setenv("VLLM_ROCM_SHUFFLE_KV_CACHE_LAYOUT", "1")
    assert [engine_on(**options).hit(TOKENS) for _ in range(2)] == [0, 64]


@pytest.mark.parametrize("setting", ["use_replayssm", "use_kda_recoverssm"])
def test_states_that_kernels_replay_have_their_own_encoding(engine_on, setting):
    worker = engine_on(**HYBRID).workers[0]
    before = Pages(worker.config, worker.cache_config, worker.caches).layers
    setattr(worker.config.cache_config, setting, True)
    after = Pages(worker.config, worker.cache_config, worker.caches).layers
    assert after[0] == before[0] and after[1] != before[1]


def test_cpus_that_torch_does_not_tell_apart_share_nothing(engine):
    def hit_on(machine):
        with (
            mock.patch("torch.backends.cpu.get_cpu_capability", return_value="DEFAULT"),
            mock.patch.object(model, "platform", SimpleNamespace(machine=lambda: machine)),
        ):
            return engine().hit(TOKENS)

    assert [hit_on(machine) for machine in ("aarch64", "riscv64", "aarch64")] == [0, 0, 64]
