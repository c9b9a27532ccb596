"""A tiny Qwen3-Next with random weights: three linear-attention layers, then one of attention."""

VOCABULARY = 1024


def write_model(folder):
    import torch
    from transformers import Qwen3NextConfig, Qwen3NextForCausalLM

    torch.manual_seed(0)
    config = Qwen3NextConfig(
        vocab_size=VOCABULARY,
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=4,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=128,
        linear_key_head_dim=128,
        linear_value_head_dim=128,
        linear_num_key_heads=1,
        linear_num_value_heads=2,
        num_experts=2,
        num_experts_per_tok=2,
        moe_intermediate_size=128,
        shared_expert_intermediate_size=128,
        initializer_range=0.08,
    )
    Qwen3NextForCausalLM(config).to(torch.bfloat16).save_pretrained(folder)
    return str(folder)
