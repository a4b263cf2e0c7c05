"""Two layers of each family at a published model's widths: sampler, scorer and trainer agree."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from rollout import SamplingParams, train
from tests.tiny import VOCAB, ids_of, open_engine, random_ids, randomised
from tests.variants import ALTERNATING

pytestmark = pytest.mark.slow

# Where they differ from the defaults of transformers' config. Mixtures have fewer experts.
WIDTHS = {
    "smollm3": {"no_rope_layer_interval": 2},
    "olmo3": ALTERNATING | {"sliding_window": 4096},
    "granite": {
        "intermediate_size": 12800,
        "num_key_value_heads": 8,
        "attention_multiplier": 2**-7,
    },
    "ministral3": {},
    "phi3": {"num_attention_heads": 24, "num_key_value_heads": 8, "partial_rotary_factor": 0.75},
    "glm4": {},
    "qwen2_moe": {"num_experts": 8},
    "glm4_moe": {"head_dim": 128, "attention_bias": True, "n_routed_experts": 16},
    "glm4_moe_lite": {"n_routed_experts": 16},
    "gpt_oss": {"num_local_experts": 8},
    "nemotron_h": {
        "hybrid_override_pattern": "M*E", "num_hidden_layers": 3, "hidden_size": 2688,
        "mamba_num_heads": 64, "num_key_value_heads": 2, "num_experts_per_tok": 6,
        "moe_intermediate_size": 1856, "moe_shared_expert_intermediate_size": 3712,
    },
    "gemma4_text": ALTERNATING | {
        "sliding_window": 1024, "hidden_size": 2816, "intermediate_size": 2112,
        "num_attention_heads": 16, "num_key_value_heads": 8, "num_global_key_value_heads": 2,
        "attention_k_eq_v": True, "enable_moe_block": True, "num_experts": 16, "top_k_experts": 8,
        "moe_intermediate_size": 704, "hidden_size_per_layer_input": 0,
        "final_logit_softcapping": 30.0,
    },
    "deepseek_v3": {"n_routed_experts": 16, "first_k_dense_replace": 1},
}  # fmt: skip


def wide_model(family, device):
    common = {
        "vocab_size": VOCAB, "num_hidden_layers": 2, "max_position_embeddings": 32_768,
        "pad_token_id": None, "bos_token_id": None, "eos_token_id": 0,
    }  # fmt: skip
    config = AutoConfig.for_model(family, **common | WIDTHS[family])
    with torch.device(device):
        return randomised(AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16), 0)


@pytest.mark.parametrize("family", WIDTHS)
def test_sampler_scorer_and_trainer_have_equal_bits(family, device):
    longest, new = (32_768, 600) if device == "cuda" else (80, 2)
    shared = random_ids(longest - new)
    prompts = [shared, shared[: longest // 2 - 5], random_ids(3)]
    model = train.align(wide_model(family, device), dtype="bfloat16")
    options = {"dtype": "bfloat16", "kv_tokens": 8 * longest, "max_model_len": longest}
    with open_engine(model, device, **options) as engine:
        params = SamplingParams(n=4, seed=0, max_tokens=new, ignore_eos=True)
        rollouts = engine.generate(prompts, params)
        scores = engine.logprob(*ids_of(rollouts))
    logprobs = train.logprob(model, *ids_of(rollouts))
    assert [each.logprobs for each in scores] == [each.logprobs for each in rollouts]
    assert [each.tolist() for each in logprobs] == [each.logprobs for each in rollouts]
    torch.cat(logprobs).mean().backward()
    assert all(each.grad.isfinite().all() for each in model.parameters())
