"""Declares a pre-norm decoder under transformers' usual tensor names."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from rollout.engine.models.layers import (
    Attention,
    Block,
    Decoder,
    GatedMLP,
    Linear,
    MoE,
    RMSNorm,
)
from rollout.engine.models.rope import rope_from
from rollout.errors import ModelError
from rollout.kernels.layout import HeadNorm, Heads
from rollout.weights.store import WeightStore

_IS_GELU = {"silu": False, "swish": False, "gelu_pytorch_tanh": True}


@dataclass(frozen=True)
class Experts:
    count: int
    inner: int
    layers: Collection[int]  # The others have an ordinary MLP.
    normalise: bool = True  # Whether the shares of a token's experts add up to 1.


@dataclass(frozen=True)
class Traits:
    """What sets one family apart from another."""

    windows: Sequence[int | None]  # One per layer. None sees the whole history.
    rotations: Sequence[Mapping[str, Any]] = ()  # One per layer, if not `rope_parameters` for all.
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    fused_names: bool = False  # The checkpoint has a qkv_proj and a gate_up_proj.
    activation_setting: str = "hidden_act"
    experts: Experts | None = None
    head_norm: bool = False
    output_norms: bool = False  # On what attention and the MLP add to the residual.
    gain_offset: float = 0.0  # Added to every norm's weight.
    embedding_scale: float = 1.0
    score_scale: float | None = None  # By default one over the root of head_dim.
    residual_scale: float = 1.0
    logit_scale: float = 1.0


def declare_decoder(config: Any, layout: WeightStore, traits: Traits) -> Decoder:
    dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    heads = Heads(config.num_attention_heads, config.num_key_value_heads, dim)
    if heads.query % heads.kv:
        raise ModelError(f"num_key_value_heads={heads.kv} does not divide {heads.query} heads")
    rotations = traits.rotations or [config.rope_parameters] * len(traits.windows)
    distinct = [each for nth, each in enumerate(rotations) if each not in rotations[:nth]]
    ropes = [rope_from(each, dim, config.max_position_embeddings) for each in distinct]
    if traits.score_scale is not None:  # The rotation scales both a query and a key.
        gain = (traits.score_scale * dim**0.5) ** 0.5
        ropes = [replace(each, magnitude=each.magnitude * gain) for each in ropes]

    table = (config.vocab_size, config.hidden_size)
    embedding = layout.single("model.embed_tokens.weight", *table)
    blocks = [
        _block(config, layout, traits, index, heads, distinct.index(rotations[index]))
        for index in range(len(traits.windows))
    ]
    if config.tie_word_embeddings:
        head = layout.tied("lm_head.weight", "model.embed_tokens.weight")
    else:
        head = layout.single("lm_head.weight", *table)
    norm = _norm(config, layout, traits, "model.norm")
    return Decoder(embedding, blocks, norm, head, ropes, traits.embedding_scale, traits.logit_scale)


def require_unset(settings: Mapping[str, Any], names: Sequence[str]) -> None:
    for name in names:
        if settings.get(name):
            raise ModelError(f"the config sets {name}, which is not supported")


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


def _block(
    config: Any, layout: WeightStore, traits: Traits, index: int, heads: Heads, rotary: int
) -> Block:
    def norm(name: str) -> RMSNorm:
        return _norm(config, layout, traits, f"model.layers.{index}.{name}_layernorm")

    first, attention = norm("input"), _attention(config, layout, traits, index, heads, rotary)
    second, mlp = norm("post_attention"), _mlp(config, layout, traits, index)
    if traits.output_norms:  # The same name then means another norm.
        return Block(
            first,
            attention,
            norm("pre_feedforward"),
            mlp,
            second,
            norm("post_feedforward"),
            traits.residual_scale,
        )
    return Block(first, attention, second, mlp, None, None, traits.residual_scale)


def _norm(config: Any, layout: WeightStore, traits: Traits, name: str) -> RMSNorm:
    weight = layout.single(f"{name}.weight", config.hidden_size)
    return RMSNorm(weight, config.rms_norm_eps, traits.gain_offset)


def _attention(
    config: Any, layout: WeightStore, traits: Traits, index: int, heads: Heads, rotary: int
) -> Attention:
    name = f"model.layers.{index}.self_attn"
    counts = {"q": heads.query, "k": heads.kv, "v": heads.kv}
    counts = {"qkv": sum(counts.values())} if traits.fused_names else counts

    def heights(kind: str) -> dict[str, int]:
        return {f"{name}.{part}_proj.{kind}": count * heads.dim for part, count in counts.items()}

    qkv = Linear(
        f"{name}.qkv_proj",
        layout.stacked(heights("weight"), config.hidden_size),
        layout.stacked(heights("bias")) if traits.qkv_bias else None,
    )
    width = heads.query * heads.dim
    output = _linear(layout, f"{name}.o_proj", config.hidden_size, width, traits.output_bias)
    head_norm = None
    if traits.head_norm:
        query, key = (layout.single(f"{name}.{part}_norm.weight", heads.dim) for part in "qk")
        head_norm = HeadNorm(query, key, config.rms_norm_eps, traits.gain_offset)
    return Attention(index, heads, qkv, output, head_norm, traits.windows[index], rotary)


def _mlp(config: Any, layout: WeightStore, traits: Traits, index: int) -> GatedMLP | MoE:
    name, hidden, experts = f"model.layers.{index}.mlp", config.hidden_size, traits.experts
    gelu = _IS_GELU.get(activation := getattr(config, traits.activation_setting))
    if gelu is None or (gelu and experts):
        raise ModelError(f"{traits.activation_setting}={activation!r} is not supported")
    if experts and index in experts.layers:
        if not 0 < (count := config.num_experts_per_tok) <= experts.count:
            raise ModelError(f"num_experts_per_tok={count} is not from 1 to {experts.count}")
        return MoE(
            index=sum(each < index for each in experts.layers),
            router=layout.single(f"{name}.gate.weight", experts.count, hidden),
            gate_up=layout.experts(
                f"{name}.experts.gate_up_proj", experts.count, 2 * experts.inner, hidden
            ),
            down=layout.experts(f"{name}.experts.down_proj", experts.count, hidden, experts.inner),
            top_k=count,
            normalise=experts.normalise,
        )
    gate, up, inner, bias = f"{name}.gate_proj", f"{name}.up_proj", config.intermediate_size, None
    if traits.fused_names:
        weight = layout.interleaved_halves(f"{name}.gate_up_proj.weight", inner, hidden)
    else:
        weight = layout.interleaved(f"{gate}.weight", f"{up}.weight", inner, hidden)
    if traits.mlp_bias:
        bias = layout.interleaved(f"{gate}.bias", f"{up}.bias", inner)
    down = _linear(layout, f"{name}.down_proj", hidden, inner, traits.mlp_bias)
    return GatedMLP(Linear(f"{name}.gate_up_proj", weight, bias), down, gelu)


def _linear(layout: WeightStore, name: str, height: int, width: int, bias: bool) -> Linear:
    weight = layout.single(f"{name}.weight", height, width)
    return Linear(name, weight, layout.single(f"{name}.bias", height) if bias else None)
