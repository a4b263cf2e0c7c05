"""The layers that model families are made of. They hold tensors and call the back end."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from rollout.engine.models.rotary import Rotary
from rollout.kernels.backend import Backend
from rollout.kernels.layout import Attend, HeadNorm, Heads, LayerCache


@dataclass(frozen=True)
class Step:
    """What the layers need to know about one forward pass."""

    backend: Backend
    positions: Tensor
    slots: Tensor
    rotary_table: Tensor
    attend: Attend


@dataclass(frozen=True)
class Linear:
    weight: Tensor
    bias: Tensor | None


@dataclass(frozen=True)
class Norm:
    weight: Tensor
    eps: float

    def __call__(self, x: Tensor, residual: Tensor | None, step: Step) -> tuple[Tensor, Tensor]:
        return step.backend.add_norm(x, residual, self.weight, self.eps)


@dataclass(frozen=True)
class Attention:
    heads: Heads  # Also says what the layer needs of the KV pool.
    qkv: Linear
    output: Linear
    head_norm: HeadNorm | None
    window: int | None

    def __call__(self, x: Tensor, cache: LayerCache, step: Step) -> Tensor:
        backend = step.backend
        qkv = backend.linear(x, self.qkv.weight, self.qkv.bias)
        queries = backend.rotate_and_store(
            qkv, step.rotary_table, step.positions, step.slots, cache, self.head_norm
        )
        mixed = queries.new_empty(queries.shape)
        step.attend(queries, cache, self.window, mixed)
        return backend.linear(mixed.flatten(1), self.output.weight, self.output.bias)


@dataclass(frozen=True)
class GatedMLP:
    gate_up: Linear
    down: Linear

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        inner = step.backend.gated_linear(x, self.gate_up.weight, self.gate_up.bias)
        return step.backend.linear(inner, self.down.weight, self.down.bias)


@dataclass(frozen=True)
class Block:
    attention_norm: Norm
    attention: Attention
    mlp_norm: Norm
    mlp: GatedMLP


@dataclass(frozen=True)
class Decoder:
    embedding: Tensor
    blocks: Sequence[Block]
    norm: Norm
    head: Tensor
    rotary: Rotary

    @property
    def vocab_size(self) -> int:
        return len(self.head)

    @property
    def heads(self) -> Heads:
        (heads,) = {block.attention.heads for block in self.blocks}
        return heads

    def __call__(self, tokens: Tensor, caches: Sequence[LayerCache], step: Step) -> Tensor:
        """Returns the normed hidden states, which `head` turns into logits."""
        x, residual = self.embedding.index_select(0, tokens), None
        for block, cache in zip(self.blocks, caches, strict=True):
            x, residual = block.attention_norm(x, residual, step)
            x = block.attention(x, cache, step)
            x, residual = block.mlp_norm(x, residual, step)
            x = block.mlp(x, step)
        return self.norm(x, residual, step)[0]
