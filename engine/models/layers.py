"""The layers that model families are made of. They hold tensors, and a step does the arithmetic."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any, Protocol

import torch
from torch import Tensor

from rollout.engine.cache.spec import CacheSpec
from rollout.engine.models.rope import RoPE
from rollout.kernels.layout import HeadNorm, Heads


class ForwardContext(Protocol):
    """One forward pass: the engine's over its KV pool, or the trainer's with gradients."""

    def linear(self, x: Tensor, layer: "Linear") -> Tensor: ...
    def gated_linear(self, x: Tensor, layer: "Linear", gelu: bool) -> Tensor: ...
    def moe(self, x: Tensor, layer: "MoE") -> Tensor: ...
    def attend(self, qkv: Tensor, layer: "Attention") -> Tensor: ...
    def add_rms_norm(
        self, x: Tensor, residual: Tensor | None, layer: "RMSNorm"
    ) -> tuple[Tensor, Tensor]: ...


@dataclass(frozen=True)
class Linear:
    name: str
    weight: Tensor
    bias: Tensor | None


@dataclass(frozen=True)
class RMSNorm:
    weight: Tensor
    eps: float
    offset: float  # Added to the weight.


@dataclass(frozen=True)
class Attention:
    index: int  # Which layer of the KV pool is its own.
    heads: Heads
    qkv: Linear
    output: Linear
    head_norm: HeadNorm | None
    window: int | None
    rotary: int  # Which of the model's rotations it uses.

    @property
    def cache(self) -> CacheSpec:
        return CacheSpec(self.heads, self.window)

    def __call__(self, x: Tensor, step: ForwardContext) -> Tensor:
        return step.linear(step.attend(step.linear(x, self.qkv), self).flatten(1), self.output)


@dataclass(frozen=True)
class GatedMLP:
    gate_up: Linear
    down: Linear
    gelu: bool

    @property
    def inner(self) -> int:
        return self.down.weight.shape[1]

    def __call__(self, x: Tensor, step: ForwardContext) -> Tensor:
        return step.linear(step.gated_linear(x, self.gate_up, self.gelu), self.down)


@dataclass(frozen=True)
class MoE:
    """Each token goes to `top_k` experts, and none is ever dropped."""

    index: int  # Among the model's mixtures.
    router: Tensor
    gate_up: Tensor  # [experts, 2 * inner, hidden]
    down: Tensor  # [experts, hidden, inner]
    top_k: int
    normalise: bool

    @property
    def inner(self) -> int:
        return self.down.shape[2]

    def __call__(self, x: Tensor, step: ForwardContext) -> Tensor:
        return step.moe(x, self)


@dataclass(frozen=True)
class Block:
    attention_norm: RMSNorm
    attention: Attention
    mlp_norm: RMSNorm
    mlp: GatedMLP | MoE
    attention_output_norm: RMSNorm | None
    mlp_output_norm: RMSNorm | None
    residual_scale: float

    @property
    def linears(self) -> tuple[Linear, ...]:
        """Those that every token goes through."""
        mlp = () if isinstance(self.mlp, MoE) else (self.mlp.gate_up, self.mlp.down)
        return (self.attention.qkv, self.attention.output, *mlp)

    @property
    def mlps_per_token(self) -> int:
        return self.mlp.top_k if isinstance(self.mlp, MoE) else 1

    def __call__(
        self, x: Tensor, residual: Tensor | None, step: ForwardContext
    ) -> tuple[Tensor, Tensor]:
        """The hidden state is `x + residual`, going in and coming out. The next norm adds them."""
        x, residual = step.add_rms_norm(x, residual, self.attention_norm)
        x = self._output(self.attention(x, step), self.attention_output_norm, step)
        x, residual = step.add_rms_norm(x, residual, self.mlp_norm)
        return self._output(self.mlp(x, step), self.mlp_output_norm, step), residual

    def _output(self, x: Tensor, norm: RMSNorm | None, step: ForwardContext) -> Tensor:
        return scaled(
            x if norm is None else step.add_rms_norm(x, None, norm)[0], self.residual_scale
        )


@dataclass(frozen=True)
class Decoder:
    embedding: Tensor
    blocks: Sequence[Block]
    norm: RMSNorm
    head: Tensor
    ropes: Sequence[RoPE]
    embedding_scale: float
    logit_scale: float

    @property
    def vocab_size(self) -> int:
        return len(self.head)

    @property
    def max_positions(self) -> int:
        return min(each.max_positions for each in self.ropes)

    @property
    def heads(self) -> Heads:
        (heads,) = {block.attention.heads for block in self.blocks}
        return heads

    @property
    def moe_layers(self) -> list[MoE]:
        return [block.mlp for block in self.blocks if isinstance(block.mlp, MoE)]

    @property
    def linears(self) -> list[Linear]:
        return [linear for block in self.blocks for linear in block.linears]

    def rope_tables(self, positions: int) -> Tensor:
        return torch.stack([each.table(positions) for each in self.ropes])

    def scaled_embeddings(self, x: Tensor) -> Tensor:
        """The factor is rounded to the dtype, as it was when Gemma was trained."""
        if self.embedding_scale == 1:
            return x
        return x * torch.tensor(self.embedding_scale, dtype=x.dtype, device="cpu").item()

    def __call__(self, tokens: Tensor, step: ForwardContext) -> Tensor:
        """Returns the normed hidden states, which `head` turns into logits."""
        x, residual = self.scaled_embeddings(self.embedding.index_select(0, tokens)), None
        for block in self.blocks:
            x, residual = block(x, residual, step)
        return scaled(step.add_rms_norm(x, residual, self.norm)[0], self.logit_scale)


def scaled(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else x * factor


def replaced(layer: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    """A layer, or a model, with `change` applied to everything of this kind in it."""
    if isinstance(layer, kind):
        return change(layer)
    if is_dataclass(layer) and not isinstance(layer, type):
        values = {each.name: getattr(layer, each.name) for each in fields(layer)}
        return replace(layer, **{k: replaced(v, kind, change) for k, v in values.items()})
    if isinstance(layer, tuple | list):
        parts = [replaced(each, kind, change) for each in layer]
        return parts if isinstance(layer, list) else type(layer)(*parts)  # Tuples are named.
    return layer
