"""OLMo 2 and 3: norms after attention and the MLP, none before, and QK-norm across the heads."""

from rollout.engine.models.layers import Attention, Block, Decoder, GatedMLP, RMSNorm
from rollout.engine.models.scope import Scope
from rollout.engine.models.settings import window_by_layer_type


def build(model: Scope) -> Decoder:
    return Decoder(model, _block)


def _block(layer: Scope, index: int) -> Block:
    config, window, rope = layer.config, None, layer.config.rope_parameters
    if config.model_type == "olmo3":
        window, rope = window_by_layer_type(config, index), rope[config.layer_types[index]]
    return Block(
        attention_norm=None,
        attention=Attention(
            layer / "self_attn",
            index,
            window,
            bias=config.attention_bias,
            wide_qk_norm=True,
            rope_parameters=rope,
        ),
        attention_output_norm=RMSNorm(layer / "post_attention_layernorm"),
        mlp_norm=None,
        mlp=GatedMLP(layer / "mlp"),
        mlp_output_norm=RMSNorm(layer / "post_feedforward_layernorm"),
    )
