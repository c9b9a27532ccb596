"""A small model of each family that `kvpool plan` knows and that the catalog does not have.

They are only constructed, for their cache specs. Most settings are left to their defaults, so that
kvpool's own copy of those is checked too.
"""

from support.vllm.families.catalog import Model

_SHAPE = {
    "dtype": "bfloat16",
    "num_hidden_layers": 4,
    "num_attention_heads": 32,
    "hidden_size": 2048,
    "max_position_embeddings": 32768,
}
_ROUTER = {"num_experts_per_tok": 2, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
_MAMBA = {"mamba_expand": 2, "mamba_d_conv": 4, "mamba_d_state": 64}
_MAMBA2 = _MAMBA | {"mamba_n_groups": 2, "mamba_n_heads": 64}
_FP8 = {"kv_cache_dtype": "fp8"}


def _model(model_type, name, arguments=None, **settings):
    architecture = name if "Model" in name else f"{name}ForCausalLM"
    settings = _SHAPE | {"model_type": model_type, "architectures": [architecture]} | settings
    return Model(settings, arguments=arguments or {})


SIZED = {
    **{
        model_type: _model(model_type, name)
        for model_type, name in {
            "cohere": "Cohere",
            "cohere2": "Cohere2",
            "ernie4_5_moe": "Ernie4_5_Moe",
            "exaone4": "Exaone4",
            "gemma": "Gemma",
            "gemma2": "Gemma2",
            "glm4": "Glm4",
            "glm_moe_dsa": "GlmMoeDsa",
            "gpt_neox": "GPTNeoX",
            "granite": "Granite",
            "granitemoe": "GraniteMoe",
            "llama": "Llama",
            "llama4_text": "Llama4",
            "ministral3": "Ministral3",
            "mistral": "Mistral",
            "mixtral": "Mixtral",
            "olmo2": "Olmo2",
            "olmo3": "Olmo3",
            "olmoe": "Olmoe",
            "opt": "OPT",
            "phi": "Phi",
            "phi3": "Phi3",
            "qwen2": "Qwen2",
            "qwen2_moe": "Qwen2Moe",
            "qwen3": "Qwen3",
            "qwen3_5_text": "Qwen3_5",
            "qwen3_moe": "Qwen3Moe",
            "qwen3_next": "Qwen3Next",
            "seed_oss": "SeedOss",
            "smollm3": "SmolLM3",
            "starcoder2": "Starcoder2",
        }.items()
    },
    "gpt2": _model("gpt2", "GPT2LMHeadModel"),
    "glm4_moe": _model("glm4_moe", "Glm4Moe", head_dim=128),
    "minimax_m2": _model(
        "minimax_m2", "MiniMaxM2", rotary_dim=64, scoring_func="sigmoid", use_routing_bias=True
    ),
    "deepseek_v2": _model("deepseek_v2", "DeepseekV2", **_ROUTER),
    "deepseek_v3": _model("deepseek_v3", "DeepseekV3", num_key_value_heads=32),
    "glm4_moe_lite": _model("glm4_moe_lite", "Glm4MoeLite", num_key_value_heads=32, **_ROUTER),
    "jamba": _model("jamba", "Jamba", attn_layer_period=3, attn_layer_offset=1, **_MAMBA),
    "falcon_h1": _model("falcon_h1", "FalconH1", **_MAMBA2),
    "granitemoehybrid": _model(
        "granitemoehybrid",
        "GraniteMoeHybrid",
        layer_types=["mamba", "mamba", "attention", "mamba"],
        **_MAMBA2,
    ),
    "lfm2": _model(
        "lfm2",
        "Lfm2",
        layer_types=["conv", "conv", "full_attention", "conv"],
        **{"conv_dim": 2048, "conv_L_cache": 3, "block_dim": 2048, "block_ff_dim": 4096},
    ),
    "nemotron_h": _model(
        "nemotron_h",
        "NemotronH",
        hybrid_override_pattern="M-*M",
        **{"mamba_num_heads": 64, "mamba_head_dim": 64, "ssm_state_size": 128},
        **{"n_groups": 8, "conv_kernel": 4},
    ),
    "llama in fp8": _model("llama", "Llama", _FP8),
    "llama with a window": _model("llama", "Llama", sliding_window=1000),
    "deepseek_v3 in fp8": _model("deepseek_v3", "DeepseekV3", _FP8, num_key_value_heads=32),
    "glm_moe_dsa in fp8": _model("glm_moe_dsa", "GlmMoeDsa", _FP8),
    "glm_moe_dsa with shared indexers": _model("glm_moe_dsa", "GlmMoeDsa", index_topk_freq=4),
    "qwen3_next in fp8": _model("qwen3_next", "Qwen3Next", _FP8),
}
