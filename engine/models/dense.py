"""Declares a dense pre-norm decoder under transformers' usual tensor names."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rollout.engine.models.layers import Attention, Block, Decoder, GatedMLP, Linear, Norm
from rollout.engine.models.rotary import rotary_from
from rollout.errors import ModelError
from rollout.kernels.layout import HeadNorm, Heads
from rollout.weights.layout import Layout


@dataclass(frozen=True)
class Traits:
    """What sets one dense family apart from another."""

    windows: Sequence[int | None]  # One per layer. None sees the whole history.
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    head_norm: bool = False


def dense_decoder(config: Any, layout: Layout, traits: Traits) -> Decoder:
    if config.hidden_act not in ("silu", "swish"):
        raise ModelError(f"hidden_act={config.hidden_act!r} is not supported; 'silu' is")
    dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    heads = Heads(config.num_attention_heads, config.num_key_value_heads, dim)
    if heads.query % heads.kv:
        raise ModelError(f"num_key_value_heads={heads.kv} does not divide {heads.query} heads")

    def norm(name: str) -> Norm:
        return Norm(layout.single(f"{name}.weight", config.hidden_size), config.rms_norm_eps)

    table = (config.vocab_size, config.hidden_size)
    embedding = layout.single("model.embed_tokens.weight", *table)
    blocks = [
        Block(
            norm(f"model.layers.{index}.input_layernorm"),
            _attention(config, layout, index, heads, traits),
            norm(f"model.layers.{index}.post_attention_layernorm"),
            _mlp(config, layout, f"model.layers.{index}.mlp", traits.mlp_bias),
        )
        for index in range(len(traits.windows))
    ]
    if config.tie_word_embeddings:
        head = layout.tied("lm_head.weight", "model.embed_tokens.weight")
    else:
        head = layout.single("lm_head.weight", *table)
    rotary = rotary_from(config.rope_parameters, dim, config.max_position_embeddings)
    return Decoder(embedding, blocks, norm("model.norm"), head, rotary)


def windows_by_layer_type(config: Any) -> list[int | None]:
    windows = {"full_attention": None}
    if config.sliding_window:
        windows["sliding_attention"] = config.sliding_window
    if unknown := set(config.layer_types) - windows.keys():
        raise ModelError(
            f"layer_types {sorted(unknown)} with sliding_window={config.sliding_window} "
            "are not supported"
        )
    return [windows[kind] for kind in config.layer_types[: config.num_hidden_layers]]


def _attention(config: Any, layout: Layout, index: int, heads: Heads, traits: Traits) -> Attention:
    name = f"model.layers.{index}.self_attn"

    def heights(kind: str) -> dict[str, int]:
        counts = {"q": heads.query, "k": heads.kv, "v": heads.kv}
        return {f"{name}.{part}_proj.{kind}": count * heads.dim for part, count in counts.items()}

    qkv = Linear(
        layout.stacked(heights("weight"), config.hidden_size),
        layout.stacked(heights("bias")) if traits.qkv_bias else None,
    )
    width = heads.query * heads.dim
    output = _linear(layout, f"{name}.o_proj", config.hidden_size, width, traits.output_bias)
    head_norm = None
    if traits.head_norm:
        query, key = (layout.single(f"{name}.{part}_norm.weight", heads.dim) for part in "qk")
        head_norm = HeadNorm(query, key, config.rms_norm_eps)
    return Attention(index, heads, qkv, output, head_norm, traits.windows[index])


def _mlp(config: Any, layout: Layout, name: str, bias: bool) -> GatedMLP:
    gate, up = f"{name}.gate_proj", f"{name}.up_proj"
    hidden, inner = config.hidden_size, config.intermediate_size
    gate_up = Linear(
        layout.interleaved(f"{gate}.weight", f"{up}.weight", inner, hidden),
        layout.interleaved(f"{gate}.bias", f"{up}.bias", inner) if bias else None,
    )
    return GatedMLP(gate_up, _linear(layout, f"{name}.down_proj", hidden, inner, bias))


def _linear(layout: Layout, name: str, height: int, width: int, bias: bool) -> Linear:
    weight = layout.single(f"{name}.weight", height, width)
    return Linear(weight, layout.single(f"{name}.bias", height) if bias else None)
