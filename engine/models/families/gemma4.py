"""Gemma 4's text models, dense and MoE. Global layers have heads of another shape."""

from dataclasses import replace

from rollout.engine.models.layers import (
    Attention,
    Block,
    Decoder,
    GatedMLP,
    ParallelMoE,
    RMSNorm,
    ScaledBlock,
)
from rollout.engine.models.scope import Scope
from rollout.engine.models.settings import require_unset, require_values, window_by_layer_type


def build(model: Scope) -> Decoder:
    config = model.config
    require_unset(config, "hidden_size_per_layer_input", "num_kv_shared_layers")
    require_values(config, hidden_activation="gelu_pytorch_tanh")
    return Decoder(
        model,
        _block,
        embedding_scale=config.hidden_size**0.5,
        logit_cap=config.final_logit_softcapping,
    )


def _block(layer: Scope, index: int) -> ScaledBlock:
    config, window = layer.config, window_by_layer_type(layer.config, index)
    is_sparse = getattr(config, "enable_moe_block", False)
    dense = GatedMLP(layer / "mlp", activation="hidden_activation")
    block = Block(
        attention_norm=RMSNorm(layer / "input_layernorm"),
        attention=Attention(
            replace(layer / "self_attn", config=config.per_layer_config[index]),
            index,
            window,
            bias=config.attention_bias,
            qk_norm=RMSNorm,
            value_norm=True,
            keys_as_values=config.attention_k_eq_v and window is None,
            rope_parameters=config.rope_parameters[config.layer_types[index]],
            scaling=1.0,
        ),
        attention_output_norm=RMSNorm(layer / "post_attention_layernorm"),
        mlp_norm=None if is_sparse else RMSNorm(layer / "pre_feedforward_layernorm"),
        mlp=ParallelMoE(layer, dense) if is_sparse else dense,
        mlp_output_norm=RMSNorm(layer / "post_feedforward_layernorm"),
    )
    return ScaledBlock(block, layer.weight("layer_scalar", 1))
