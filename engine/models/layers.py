"""The layers that model families are made of. They hold tensors, and a step does the arithmetic."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from rollout.engine.models.rotary import Rotary
from rollout.kernels.layout import HeadNorm, Heads


class Step(Protocol):
    """One forward pass: the engine's over its KV pool, or the trainer's with gradients."""

    def linear(self, x: Tensor, layer: "Linear") -> Tensor: ...
    def gated_linear(self, x: Tensor, layer: "Linear") -> Tensor: ...
    def attend(self, qkv: Tensor, layer: "Attention") -> Tensor: ...
    def add_norm(
        self, x: Tensor, residual: Tensor | None, layer: "Norm"
    ) -> tuple[Tensor, Tensor]: ...


@dataclass(frozen=True)
class Linear:
    weight: Tensor
    bias: Tensor | None


@dataclass(frozen=True)
class Norm:
    weight: Tensor
    eps: float


@dataclass(frozen=True)
class Attention:
    index: int  # Which layer of the KV pool is its own.
    heads: Heads
    qkv: Linear
    output: Linear
    head_norm: HeadNorm | None
    window: int | None

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        return step.linear(step.attend(step.linear(x, self.qkv), self).flatten(1), self.output)


@dataclass(frozen=True)
class GatedMLP:
    gate_up: Linear
    down: Linear

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        return step.linear(step.gated_linear(x, self.gate_up), self.down)


@dataclass(frozen=True)
class Block:
    attention_norm: Norm
    attention: Attention
    mlp_norm: Norm
    mlp: GatedMLP

    def __call__(self, x: Tensor, residual: Tensor | None, step: Step) -> tuple[Tensor, Tensor]:
        """The hidden state is `x + residual`, going in and coming out. The next norm adds them."""
        x, residual = step.add_norm(x, residual, self.attention_norm)
        x, residual = step.add_norm(self.attention(x, step), residual, self.mlp_norm)
        return self.mlp(x, step), residual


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
    def weights_per_token(self) -> int:
        """How many weights a token is multiplied by."""
        parts = (
            (b.attention.qkv, b.attention.output, b.mlp.gate_up, b.mlp.down) for b in self.blocks
        )
        return self.head.numel() + sum(each.weight.numel() for some in parts for each in some)

    @property
    def heads(self) -> Heads:
        (heads,) = {block.attention.heads for block in self.blocks}
        return heads

    def __call__(self, tokens: Tensor, step: Step) -> Tensor:
        """Returns the normed hidden states, which `head` turns into logits."""
        x, residual = self.embedding.index_select(0, tokens), None
        for block in self.blocks:
            x, residual = block(x, residual, step)
        return step.add_norm(x, residual, self.norm)[0]
