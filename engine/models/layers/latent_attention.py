"""Multi-head latent attention (MLA). Each head's key and value are projections of one latent.

Only the latent is cached, with one rotated key for all heads. Attention is in the absorbed form:
the key's projection is applied to the query, and the value's to the result. Under tensor
parallelism each rank has some of the heads, and all of the cache.
"""

from typing import Protocol

from torch import Tensor

from rollout.engine.cache.spec import CacheSpec
from rollout.engine.models.layers.linear import Linear, LinearContext
from rollout.engine.models.layers.norm import NormContext, RMSNorm
from rollout.engine.models.layers.rope import rope_from, yarn_gain
from rollout.engine.models.scope import Scope
from rollout.engine.models.settings import require_unset
from rollout.kernels.layout import Heads, LatentWeights, RopeStyle
from rollout.weights.spec import Section

_EPS = 1e-6  # Of both norms, whatever the config's rms_norm_eps is.
_WIDTHS = "q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"


class LatentContext(LinearContext, NormContext, Protocol):
    def attend_latent(
        self, queries: Tensor, compressed: Tensor, layer: "LatentAttention"
    ) -> Tensor:
        """From [tokens, heads, query dim] and [tokens, heads.dim] to [tokens, heads, value dim]."""


class LatentAttention:
    window = sinks = None
    all_kv_heads = 1

    def __init__(self, scope: Scope, index: int) -> None:
        self.index, config, hidden = index, scope.config, scope.config.hidden_size
        require_unset(config, "attention_bias")
        heads, latent, rank = config.num_attention_heads, config.kv_lora_rank, config.q_lora_rank
        rotated, settings = config.qk_rope_head_dim, config.rope_parameters
        self.plain_dim: int = config.qk_nope_head_dim  # Of a key, the part without RoPE.
        self.value_dim: int = config.v_head_dim
        self.rope = rope_from(settings, rotated, config.max_position_embeddings, None)
        self.rope_style = RopeStyle(interleaved=bool(config.rope_interleave))
        query_dim, gain = self.plain_dim + rotated, 1.0
        if settings.get("rope_type", "default") != "default" and settings.get("mscale_all_dim"):
            gain = yarn_gain(settings["factor"], settings["mscale_all_dim"])
        scaling = query_dim**-0.5 * gain**2
        self.heads = Heads(heads // scope.tp_size, 1, latent + rotated, latent, scaling)
        self.cache = CacheSpec(self.heads, None)
        self.widths = {name: getattr(config, name) or 0 for name in _WIDTHS}

        # One projection gives the queries, or their own latent, and then what is cached.
        by_head, cached = Section(heads * query_dim, unit=query_dim), self.heads.dim
        name, first = ("q_a_proj", Section(rank, unit=rank)) if rank else ("q_proj", by_head)
        fuses = {
            name: [range(first.rows)],
            "kv_a_proj_with_mqa": [range(first.rows, first.rows + cached)],
        }
        self.input = Linear(
            scope, "qkv_a_proj", hidden, [first, Section(cached, unit=cached)], False, fuses
        )
        self.query_norm = RMSNorm(scope / "q_a_layernorm", rank, eps=_EPS) if rank else None
        self.query_up = Linear(scope, "q_b_proj", rank, [by_head], False) if rank else None
        self.norm = RMSNorm(scope / "kv_a_layernorm", latent, eps=_EPS)
        rows = self.plain_dim + self.value_dim
        self.up = scope.weight(
            "kv_b_proj.weight", heads * rows, latent, shard=[Section(heads * rows, unit=rows)]
        )
        self.output = Linear(scope, "o_proj", heads * self.value_dim, [Section(hidden)], False)
        self.linears = tuple(filter(None, (self.input, self.query_up, self.output)))

    def absorbed(self, up: Tensor, gain: Tensor) -> tuple[LatentWeights, Tensor]:
        """Given the tensors of `up` and `norm`: what the kernels take, and the values' part."""
        keys, values = up.unflatten(0, (self.heads.query, -1)).tensor_split([self.plain_dim], 1)
        return LatentWeights(keys, gain, self.norm.eps), values

    def __call__(self, x: Tensor, context: LatentContext) -> Tensor:
        queries, compressed = context.linear(x, self.input).tensor_split([-self.heads.dim], 1)
        if self.query_norm and self.query_up:
            normed = context.add_rms_norm(queries, None, self.query_norm)[0]
            queries = context.linear(normed, self.query_up)
        by_head = queries.unflatten(1, (self.heads.query, -1))
        attended = context.attend_latent(by_head, compressed, self).flatten(1)
        return context.all_gather(context.linear(context.all_gather(attended), self.output))
