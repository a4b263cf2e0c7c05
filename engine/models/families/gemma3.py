"""Gemma 3's text models: sliding and global layers with a RoPE each, and norms all round."""

from rollout.engine.models.layers import Attention, Block, Decoder, GatedMLP, RMSNorm
from rollout.engine.models.scope import Scope
from rollout.engine.models.settings import require_unset, window_by_layer_type

_MUST_BE_UNSET = "attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention"


def build(model: Scope) -> Decoder:
    require_unset(model.config, *_MUST_BE_UNSET)
    return Decoder(model, _block, norm=_norm, embedding_scale=model.config.hidden_size**0.5)


def _block(layer: Scope, index: int) -> Block:
    config = layer.config
    return Block(
        attention_norm=_norm(layer / "input_layernorm"),
        attention=Attention(
            layer / "self_attn",
            index,
            window_by_layer_type(config, index),
            bias=config.attention_bias,
            qk_norm=_norm,
            rope_parameters=config.rope_parameters[config.layer_types[index]],
            scaling=config.query_pre_attn_scalar**-0.5,
        ),
        attention_output_norm=_norm(layer / "post_attention_layernorm"),
        mlp=GatedMLP(layer / "mlp", activation="hidden_activation"),
        mlp_norm=_norm(layer / "pre_feedforward_layernorm"),
        mlp_output_norm=_norm(layer / "post_feedforward_layernorm"),
    )


def _norm(scope: Scope, width: int | None = None) -> RMSNorm:
    return RMSNorm(scope, width, offset=1.0)
