"""A tiny config for each family, and for each setting that changes its mathematics."""

from tests.tiny import tiny_model

ORIGINAL = {"original_max_position_embeddings": 128, "factor": 16.0, "rope_theta": 5e4}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **ORIGINAL}
YARN = {"rope_type": "yarn", **ORIGINAL}
SLIDING = {"use_sliding_window": True, "sliding_window": 70}
MOE = {"num_local_experts": 7, "num_experts_per_tok": 3}
GRANITE = {
    "embedding_multiplier": 3.0, "attention_multiplier": 0.1, "residual_multiplier": 0.6,
    "logits_scaling": 1.7,
}  # fmt: skip
GEMMA = {
    "layer_types": ["sliding_attention", "full_attention"], "sliding_window": 70,
    "query_pre_attn_scalar": 200, "tie_word_embeddings": True,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
    },
}  # fmt: skip
LONG = {
    "rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 1600,
    "short_factor": [1 + k / 9 for k in range(8)], "long_factor": [9.0] * 8,
}  # fmt: skip
THREE_QUARTERS = {
    "partial_rotary_factor": 0.75,
    "short_factor": LONG["short_factor"][:6],
    "long_factor": [9.0] * 6,
}
ALTERNATING = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 70}
YARN_IF_FULL = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 5e4}, "full_attention": YARN,
}  # fmt: skip
HYBRID = {
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "num_hidden_layers": 3, "linear_num_key_heads": 2, "linear_num_value_heads": 4,
    "linear_key_head_dim": 32, "linear_value_head_dim": 32,
}  # fmt: skip
SHARED = {
    "num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 48,
}  # fmt: skip
SIGMOID = {
    "n_routed_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 32,
    "n_group": 4, "topk_group": 2, "routed_scaling_factor": 1.8, "first_k_dense_replace": 1,
}  # fmt: skip
LATENT = {
    "num_key_value_heads": 4, "q_lora_rank": 48, "kv_lora_rank": 32, "qk_nope_head_dim": 24,
    "qk_rope_head_dim": 16, "v_head_dim": 32,
}  # fmt: skip
MAMBA = {
    "mamba_num_heads": 4, "mamba_head_dim": 16, "n_groups": 2, "ssm_state_size": 32,
    "chunk_size": 32, "pad_token_id": None,
}  # fmt: skip
NEMOTRON_MOE = SIGMOID | {"moe_shared_expert_intermediate_size": 48, "moe_latent_size": 32}
GEMMA4 = ALTERNATING | {
    "global_head_dim": 32, "hidden_size_per_layer_input": 0, "final_logit_softcapping": 3.0,
    "tie_word_embeddings": True,
}  # fmt: skip
KEYS_AS_VALUES = {
    "attention_k_eq_v": True,
    "num_key_value_heads": 4,
    "num_global_key_value_heads": 1,
}
GEMMA4_MOE = {
    "enable_moe_block": True,
    "num_experts": 7,
    "top_k_experts": 3,
    "moe_intermediate_size": 32,
}
VARIANTS = {
    "llama": ("llama", {"tie_word_embeddings": True}),
    "llama-biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama-llama3": ("llama", {"rope_parameters": LLAMA3}),
    "llama-linear": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 4.0}}),
    "llama-yarn": ("llama", {"rope_parameters": YARN}),
    "llama-yarn-tuned": (
        "llama",
        {"rope_parameters": YARN | {"beta_fast": 8.0, "truncate": False, "attention_factor": 1.1}},
    ),
    "mistral": ("mistral", {"sliding_window": None}),
    "mistral-window": ("mistral", {"sliding_window": 70}),
    "qwen2": ("qwen2", {"sliding_window": 70, "use_sliding_window": False}),
    "qwen2-later-layers-slide": ("qwen2", SLIDING | {"max_window_layers": 1}),
    "qwen3": ("qwen3", {}),
    "qwen3-first-layer-slides": (
        "qwen3",
        SLIDING | {"layer_types": ["sliding_attention", "full_attention"], "attention_bias": True},
    ),
    "qwen3-moe": ("qwen3_moe", MOE | {"moe_intermediate_size": 40, "norm_topk_prob": True}),
    "qwen3-moe-some-layers": (
        "qwen3_moe",
        MOE | SLIDING | {"moe_intermediate_size": 24, "mlp_only_layers": [0]},
    ),
    "qwen3.5": ("qwen3_5_text", HYBRID | {"tie_word_embeddings": True}),
    "qwen3.5-moe": ("qwen3_5_moe_text", HYBRID | SHARED | {"attention_bias": True}),
    "qwen3-next": (
        "qwen3_next",
        HYBRID
        | SHARED
        | {"mlp_only_layers": [1], "norm_topk_prob": False, "linear_value_head_dim": 64},
    ),
    "mixtral": ("mixtral", MOE | {"num_experts_per_tok": 2, "sliding_window": 70}),
    "granitemoe": ("granitemoe", MOE | GRANITE | {"tie_word_embeddings": True}),
    "gemma3": ("gemma3_text", GEMMA),
    "phi3": ("phi3", {"pad_token_id": None, "sliding_window": 70}),
    "phi3-longrope": (
        "phi3",
        {"pad_token_id": None, "original_max_position_embeddings": 1600, "rope_parameters": LONG},
    ),
    "phi4-mini": (
        "phi3",
        {
            "pad_token_id": None,
            "original_max_position_embeddings": 1600,
            "rope_parameters": LONG | THREE_QUARTERS,
        },
    ),
    "smollm3": (
        "smollm3",
        SLIDING | {"no_rope_layer_interval": 2, "rope_parameters": YARN, "pad_token_id": None},
    ),
    "olmo2": ("olmo2", {"pad_token_id": None, "attention_bias": True}),
    "olmo3": ("olmo3", ALTERNATING | {"pad_token_id": None, "rope_parameters": YARN_IF_FULL}),
    "granite": ("granite", GRANITE | {"tie_word_embeddings": True, "mlp_bias": True}),
    "ministral": ("ministral", ALTERNATING),
    "ministral3": (
        "ministral3",
        {"pad_token_id": None, "rope_parameters": YARN | {"llama_4_scaling_beta": 0.1}},
    ),
    "glm": ("glm", {"pad_token_id": None, "eos_token_id": []}),
    "glm4": ("glm4", {"pad_token_id": None, "eos_token_id": []}),
    "qwen2-moe": ("qwen2_moe", SHARED | SLIDING | {"decoder_sparse_step": 2}),
    "gpt-oss": (
        "gpt_oss",
        MOE | ALTERNATING | {"intermediate_size": 64, "swiglu_limit": 2.0, "rope_parameters": YARN},
    ),
    "nemotron-h": (
        "nemotron_h",
        MAMBA | {"hybrid_override_pattern": "M*-M", "num_hidden_layers": 4, "use_bias": True},
    ),
    "nemotron3": (
        "nemotron_h",
        MAMBA | NEMOTRON_MOE | {"hybrid_override_pattern": "ME*", "num_hidden_layers": 3},
    ),
    "gemma4": ("gemma4_unified_text", GEMMA4 | {"attention_bias": True}),
    "gemma4-moe": ("gemma4_text", GEMMA4 | KEYS_AS_VALUES | GEMMA4_MOE),
    "glm4.5": ("glm4_moe", SIGMOID | {"use_qk_norm": True, "attention_bias": True}),
    "deepseek-v3": (
        "deepseek_v3",
        SIGMOID | LATENT | {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 0.7}},
    ),
    "moonlight": (
        "deepseek_v3",
        SIGMOID
        | LATENT
        | {"q_lora_rank": None, "n_shared_experts": 2, "n_group": 1, "topk_group": 1},
    ),
    "glm4.7-flash": (
        "glm4_moe_lite",
        SIGMOID | LATENT | {"v_head_dim": 48, "rope_interleave": False, "norm_topk_prob": False},
    ),
}


def variant_model(variant, seed=0, **more):
    family, settings = VARIANTS[variant]
    model = tiny_model(seed, family, **settings | more)
    for module in model.modules():  # Two things that transformers 5.17 does otherwise than 5.27.
        if type(module).__name__ == "GptOssExperts":
            module.limit = model.config.swiglu_limit
        elif hasattr(module, "time_step_limit"):
            module.time_step_limit = 0.0, float("inf")
    return model
