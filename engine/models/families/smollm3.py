"""SmolLM3: Llama, with no positional encoding in every fourth layer."""

from rollout.engine.models.layers import Attention, Block, Decoder, GatedMLP, RMSNorm
from rollout.engine.models.scope import Scope
from rollout.engine.models.settings import window_by_layer_type


def build(model: Scope) -> Decoder:
    return Decoder(model, _block)


def _block(layer: Scope, index: int) -> Block:
    config, rotates = layer.config, bool(layer.config.no_rope_layers[index])  # There, 0 means none.
    window, bias = window_by_layer_type(config, index), config.attention_bias
    return Block(
        RMSNorm(layer / "input_layernorm"),
        Attention(layer / "self_attn", index, window, bias=bias, rotates=rotates),
        RMSNorm(layer / "post_attention_layernorm"),
        GatedMLP(layer / "mlp", bias=config.mlp_bias),
    )
