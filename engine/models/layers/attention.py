"""Grouped-query attention with RoPE. Under tensor parallelism each rank has some of the heads."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

import torch
from torch import Tensor

from rollout import checks
from rollout.engine.cache.spec import CacheSpec
from rollout.engine.models.layers.linear import Linear, LinearContext
from rollout.engine.models.layers.norm import NormContext, RMSNorm
from rollout.engine.models.layers.rope import RoPE, no_rope, rope_from
from rollout.engine.models.scope import Scope
from rollout.errors import ModelError
from rollout.kernels.layout import PLAIN_ROPE, HeadNorm, Heads, RopeStyle
from rollout.weights.spec import Section


class AttentionContext(LinearContext, NormContext, Protocol):
    def attend(self, qkv: Tensor, layer: "Attention") -> Tensor: ...
    def own_columns(self, x: Tensor) -> Tensor:
        """The inverse of `all_gather`."""


class Attention:
    def __init__(
        self,
        scope: Scope,
        index: int,
        window: int | None = None,  # A sliding window. None sees the whole history.
        *,
        bias: bool = False,  # On all four projections.
        qkv_bias: bool = False,
        qk_norm: Callable[[Scope, int], RMSNorm] | None = None,  # Over each head.
        wide_qk_norm: bool = False,  # An RMSNorm over all query heads, and one over all key heads.
        value_norm: bool = False,  # Beside `qk_norm`, one with no gain over each value head.
        keys_as_values: bool = False,  # Whether k_proj serves as v_proj too.
        rotates: bool = True,
        rope_style: RopeStyle = PLAIN_ROPE,
        rope_parameters: Mapping[str, Any] | None = None,  # By default the config's.
        scaling: float | None = None,  # Of the scores. By default head_dim ** -0.5.
        fused: bool = False,  # Whether transformers has one qkv_proj too.
        partial_rope: bool = False,  # Whether the family honours `partial_rotary_factor`.
        gated: bool = False,  # Whether each head's rows of q_proj are followed by an output gate's.
        sinks: bool = False,  # A logit for each head, which takes a share of its softmax.
        inputs: int | None = None,  # By default the config's hidden_size.
    ) -> None:
        self.index, self.window = index, window
        config, hidden = scope.config, scope.config.hidden_size
        heads, kv = config.num_attention_heads, config.num_key_value_heads
        dim = getattr(config, "head_dim", None) or hidden // heads
        self.all_kv_heads = checks.integer("num_key_value_heads", kv, 1, ModelError)
        if heads % kv:
            raise ModelError(f"num_key_value_heads={kv} does not divide {heads} heads")
        self.heads = Heads(heads // scope.tp_size, max(kv // scope.tp_size, 1), dim)  # This rank's.
        self.cache, self.widths = CacheSpec(self.heads, window), {"head_dim": dim}
        self.rope, self.rope_style = no_rope(dim), rope_style
        if rotates:
            self.rope = _rope(config, rope_parameters, dim, scaling, is_partial=partial_rope)
        if scaling is not None and not (rotates and 2 * len(self.rope.frequencies) == dim):
            raise ModelError("a scaling of the scores needs RoPE on all of a head")

        k, v, end = heads * dim, (heads + kv) * dim, (heads + 2 * kv) * dim
        parts = {"q_proj": [range(k)], "k_proj": [range(k, v)], "v_proj": [range(v, end)]}
        shard = [Section(count * dim, unit=dim) for count in (heads, kv, kv)]
        self._value_norm, self._keys_as_values = value_norm, keys_as_values
        if keys_as_values:
            del parts["v_proj"], shard[2]
        if gated:  # The gates go after the values.
            firsts = (section + head * dim for head in range(heads) for section in (0, end))
            parts["q_proj"] = [range(first, first + dim) for first in firsts]
            shard.append(shard[0])
        fuses, self.gated = {} if fused else parts, gated
        self.qkv = Linear(scope, "qkv_proj", inputs or hidden, shard, bias or qkv_bias, fuses)
        self.output = Linear(scope, "o_proj", heads * dim, [Section(hidden)], bias)
        self.linears = self.qkv, self.output
        self.qk_norms = [qk_norm(scope / name, dim) for name in ("q_norm", "k_norm") if qk_norm]
        self.sinks = scope.weight("sinks", heads, shard=[Section(heads)]) if sinks else None
        widths = {"q_norm": heads * dim, "k_norm": kv * dim} if wide_qk_norm else {}
        self._wide_norms = [RMSNorm(scope / name, width) for name, width in widths.items()]
        if wide_qk_norm and kv < scope.tp_size:
            raise ModelError(
                f"tensor_parallel={scope.tp_size} cannot share out the {kv} KV heads of one k_norm"
            )

    def head_norm(self, *gains: Tensor) -> HeadNorm | None:
        """`qk_norms` as the kernels take them, given their tensors."""
        norms = self.qk_norms
        if not norms:
            return None
        return HeadNorm(gains[0], gains[1], norms[0].eps, norms[0].offset, self._value_norm)

    def __call__(self, x: Tensor, context: AttentionContext) -> Tensor:
        qkv = context.linear(x, self.qkv)
        if self._keys_as_values:
            qkv = torch.cat((qkv, qkv[:, self.heads.query * self.heads.dim :]), 1)
        if self._wide_norms:
            qkv = self._with_wide_norms(qkv, context)
        if self.gated:
            qkv, gates = qkv.tensor_split([-self.heads.query * self.heads.dim], 1)
            attended = context.sigmoid_gate(context.attend(qkv, self).flatten(1), gates)
        else:
            attended = context.attend(qkv, self).flatten(1)
        return context.all_gather(context.linear(context.all_gather(attended), self.output))

    def _with_wide_norms(self, qkv: Tensor, context: AttentionContext) -> Tensor:
        """Each rank norms all ranks' heads, so that no sum is split."""
        heads = self.heads
        *both, rest = qkv.tensor_split(
            [heads.query * heads.dim, (heads.query + heads.kv) * heads.dim], 1
        )
        normed = (
            context.add_rms_norm(context.all_gather(x), None, norm)[0]
            for x, norm in zip(both, self._wide_norms, strict=True)
        )
        return torch.cat((*map(context.own_columns, normed), rest), 1)


def _rope(
    config: Any,
    given: Mapping[str, Any] | None,
    dim: int,
    scaling: float | None,
    *,
    is_partial: bool,
) -> RoPE:
    settings, rotated = dict(given or config.rope_parameters), dim
    if is_partial:
        rotated = int(dim * settings.pop("partial_rotary_factor", 1))
        if not 0 < rotated <= dim or dim % 2:
            raise ModelError(f"partial_rotary_factor gives {rotated} of {dim} dimensions")
    return rope_from(settings, rotated, config.max_position_embeddings, scaling)
