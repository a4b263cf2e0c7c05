"""gpt-oss: attention sinks, a sliding window in every other layer, and clamped, biased experts."""

from rollout.engine.models.layers import Attention, Block, ClampedExperts, Decoder, MoE, RMSNorm
from rollout.engine.models.scope import Scope
from rollout.engine.models.settings import window_by_layer_type


def build(model: Scope) -> Decoder:
    return Decoder(model, _block)


def _block(layer: Scope, index: int) -> Block:
    config, window = layer.config, window_by_layer_type(layer.config, index)
    count, inner = config.num_local_experts, config.intermediate_size
    return Block(
        RMSNorm(layer / "input_layernorm"),
        Attention(layer / "self_attn", index, window, bias=config.attention_bias, sinks=True),
        RMSNorm(layer / "post_attention_layernorm"),
        MoE(layer / "mlp", count, inner, experts=ClampedExperts, router_bias=True),
    )
