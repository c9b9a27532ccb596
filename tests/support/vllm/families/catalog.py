"""The models under test, each as the settings of its config.json.

A setting that is left out has the default of the model's config class. Settings that no cache
depends on are given only where vLLM needs them to construct the model.
"""

from dataclasses import dataclass, field, replace

LONG_PROMPT = 16384  # Each engine has room for this many tokens, and a short answer.
CHUNK_TOKENS = 2048  # The most that one step computes.


@dataclass(frozen=True)
class Model:
    """A model, and how an engine is started for it."""

    settings: dict
    small: dict = field(default_factory=dict)  # The changes for a test with few layers and heads.
    arguments: dict = field(default_factory=dict)  # Those of vLLM's EngineArgs.
    draft: dict | None = None  # The config.json of a draft model that has a folder of its own.


def _model_type(architecture, model_type):
    return {"architectures": [architecture], "model_type": model_type, "dtype": "bfloat16"}


def _with_mtp(model):
    speculation = {"method": "mtp", "num_speculative_tokens": 3}
    return replace(model, arguments=model.arguments | {"speculative_config": speculation})


# The defaults of transformers' DeepseekV32Config. Some are spelt out, since vLLM 0.32 reads this
# model with the config class of V3.
_DEEPSEEK_V32 = Model(
    _model_type("DeepseekV32ForCausalLM", "deepseek_v32")
    | {
        "index_topk": 2048,
        "index_head_dim": 128,
        "index_n_heads": 64,
        "max_position_embeddings": 163840,
        "num_nextn_predict_layers": 1,
        "topk_method": "noaux_tc",
        "scoring_func": "sigmoid",
    },
    small={"num_hidden_layers": 2, "first_k_dense_replace": 1},
)

# What DeepSeek V4 and V4.1 have in common.
_COMPRESSED_ATTENTION = {
    "num_attention_heads": 64,
    "num_key_value_heads": 1,
    "head_dim": 512,
    "qk_rope_head_dim": 64,
    "o_lora_rank": 1024,
    "o_groups": 8,
    "sliding_window": 128,
    "index_head_dim": 128,
    "index_topk": 512,
    "vocab_size": 129280,
    "max_position_embeddings": 1048576,
    "rope_theta": 10000,
    "compress_rope_theta": 160000,
    "rope_parameters": {"rope_type": "default"},
    "hc_mult": 4,
    "hc_eps": 1e-6,
    "hc_sinkhorn_iters": 20,
    "hidden_act": "silu",
    "n_shared_experts": 1,
    "num_experts_per_tok": 6,
    "norm_topk_prob": True,
    "topk_method": "noaux_tc",
    "swiglu_limit": 10.0,
}

# The config.json of deepseek-ai/DeepSeek-V4-Flash, as ai-dynamo/aiconfigurator has copied it.
_DEEPSEEK_V4 = Model(
    _model_type("DeepseekV4ForCausalLM", "deepseek_v4")
    | _COMPRESSED_ATTENTION
    | {
        "num_hidden_layers": 43,
        "compress_ratios": [0, 0, *[4, 128] * 20, 4, 0],
        "hidden_size": 4096,
        "q_lora_rank": 1024,
        "index_n_heads": 64,
        "n_routed_experts": 256,
        "moe_intermediate_size": 2048,
        "num_hash_layers": 3,
        "rms_norm_eps": 1e-6,
    },
    small={"num_hidden_layers": 3, "compress_ratios": [0, 4, 128], "num_hash_layers": 1},
    arguments={"kv_cache_dtype": "fp8"},
)

# The config.json of deepseek-ai/DeepSeek-V4.1-Flash, as several other engines' tests quote it. Its
# vision tower and its Engram tables have no cache, and are left out.
_DEEPSEEK_V41 = Model(
    _model_type("DeepseekV41ForCausalLM", "deepseek_v41")
    | _COMPRESSED_ATTENTION
    | {
        "num_hidden_layers": 40,
        "compress_ratios": [0, 0, *[2] * 18, *[1] * 20],
        "kv_source_layer_ids": [2, 8, 14, 20],
        "index_source_layer_ids": [2, 8, 14, 20, 24, 28, 32, 36],
        "hidden_size": 5120,
        "q_lora_rank": 1280,
        "index_n_heads": 32,
        "n_routed_experts": 384,
        "moe_intermediate_size": 2304,
        "rms_norm_eps": 1e-20,
    },
    small={
        "num_hidden_layers": 5,
        "compress_ratios": [0, 2, 2, 1, 1],
        "kv_source_layer_ids": [1, 3],
        "index_source_layer_ids": [1, 3, 4],
    },
    # The default backend on an H100 cannot be imported without NVIDIA's CuTe compiler.
    arguments={
        "kv_cache_dtype": "fp8",
        "attention_backend": "FLASHMLA_SPARSE",
        "language_model_only": True,
    },
)

# The defaults of transformers' Glm5NextTextConfig. Copies of GLM-5.3-Flash's config.json agree with
# them, except for index_kpool.
_GLM5_NEXT = Model(
    _model_type("Glm5NextForCausalLM", "glm5_next_text")
    | {
        "index_kpool": 4,
        "mhc": True,
        "mla_use_nope": True,
        "indexer_rope_interleave": True,
        "topk_method": "noaux_tc",
        "scoring_func": "sigmoid",
    },
    small={"num_hidden_layers": 4, "linear_num_heads": 8},
    arguments={"additional_config": {"kda_prefill_backend": "triton"}},  # The default is compiled.
)

# The defaults of transformers' Qwen3_5MoeTextConfig, which are those of Qwen3.5-35B-A3B. Copies of
# that model's config.json add the state's dtype and the MTP layer.
_QWEN35 = Model(
    _model_type("Qwen3_5MoeForCausalLM", "qwen3_5_moe_text")
    | {"mamba_ssm_dtype": "float32", "mtp_num_hidden_layers": 1},
    small={
        "num_hidden_layers": 4,
        "num_key_value_heads": 1,
        "linear_num_key_heads": 4,
        "linear_num_value_heads": 8,
    },
)

# The defaults of transformers' GptOssConfig, which has the 36 layers of gpt-oss-120b.
_GPT_OSS = Model(
    _model_type("GptOssForCausalLM", "gpt_oss"),
    small={"num_hidden_layers": 4, "num_key_value_heads": 2},
)

# Gemma3_27B in google-deepmind/gemma, without its vision tower.
_GEMMA3 = Model(
    _model_type("Gemma3ForCausalLM", "gemma3_text")
    | {
        "num_hidden_layers": 62,
        "hidden_size": 5376,
        "num_attention_heads": 32,
        "num_key_value_heads": 16,
        "head_dim": 128,
        "sliding_window": 1024,
    },
    small={"num_hidden_layers": 6, "num_key_value_heads": 1},
)

# By the name of their row in docs/support.md.
PUBLISHED = {
    "DeepSeek V3.2": _DEEPSEEK_V32,
    "DeepSeek V3.2 with MTP": _with_mtp(_DEEPSEEK_V32),
    "DeepSeek V4 Flash": _DEEPSEEK_V4,
    "DeepSeek V4.1 Flash": _DEEPSEEK_V41,
    "GLM-5.3 Flash": _GLM5_NEXT,
    "Qwen3.5 35B-A3B": _QWEN35,
    "Qwen3.5 35B-A3B with MTP": _with_mtp(_QWEN35),
    "gpt-oss 120B": _GPT_OSS,
    "Gemma 3 27B": _GEMMA3,
}

_TINY = {
    "num_hidden_layers": 2,
    "hidden_size": 512,
    "intermediate_size": 512,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "vocab_size": 1024,
    "max_position_embeddings": 32768,
}

# These have vLLM's real layers too, but they are no published model's shape or set-up.
OTHERS = {
    # vLLM cuts each padded page into two kernel blocks, of which the second ends in the padding.
    "DeepSeek V4 in larger blocks": replace(
        _DEEPSEEK_V4, arguments=_DEEPSEEK_V4.arguments | {"block_size": 512}
    ),
    "DFlash": Model(
        _model_type("Qwen3ForCausalLM", "qwen3") | _TINY,
        arguments={"speculative_config": {"method": "dflash", "num_speculative_tokens": 3}},
        draft=_model_type("DFlashDraftModel", "qwen3")
        | _TINY
        | {
            "num_hidden_layers": 1,
            "dflash_config": {
                "use_swa": True,
                "swa_window_size": 512,
                "mask_token_id": 1023,
                "target_layer_ids": [0],
            },
        },
    ),
    # The language model of Unlimited-OCR, with the two settings that vLLM chooses for that model.
    "R-SWA": Model(
        _model_type("DeepseekV2ForCausalLM", "deepseek_v2")
        | _TINY
        | {"rswa_window": 16, "qk_nope_head_dim": 0, "qk_rope_head_dim": 0, "kv_lora_rank": 0}
        | {"first_k_dense_replace": 1, "n_group": 1, "topk_group": 1, "num_experts_per_tok": 2},
        arguments={"enable_prefix_caching": False, "attention_backend": "TRITON_ATTN"},
    ),
    # The attention of openPangu Pro MoE V2.
    "Sink attention": Model(
        _model_type("PanguEmbeddedForCausalLM", "llama")
        | _TINY
        | {"param_sink_number": 128, "qk_nope_dim": 128, "qk_rope_dim": 64, "v_channels": 128},
    ),
}

MODELS = PUBLISHED | OTHERS
