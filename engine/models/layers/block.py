"""Blocks: what one of transformers' decoder layers adds to the residual stream."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from rollout.engine.models.layers.attention import Attention, AttentionContext
from rollout.engine.models.layers.delta_net import GatedDeltaNet
from rollout.engine.models.layers.latent_attention import LatentAttention, LatentContext
from rollout.engine.models.layers.mamba import Mamba2
from rollout.engine.models.layers.mlp import GatedMLP, SquaredReluMLP
from rollout.engine.models.layers.moe import MoE, MoEContext
from rollout.engine.models.layers.norm import RMSNorm
from rollout.engine.models.layers.recurrent import RecurrentContext
from rollout.weights.spec import WeightSpec

Mixer = Attention | LatentAttention | GatedDeltaNet | Mamba2
FeedForward = GatedMLP | SquaredReluMLP | MoE


class ForwardContext(AttentionContext, LatentContext, MoEContext, RecurrentContext, Protocol):
    """One forward pass: the engine's over its KV pool, or the trainer's with gradients."""


class AnyBlock(Protocol):
    @property
    def layers(self) -> tuple[Mixer | FeedForward, ...]: ...

    def __call__(
        self, x: Tensor, residual: Tensor | None, context: ForwardContext
    ) -> tuple[Tensor, Tensor | None]:
        """The hidden state is `summed(x, residual)`, going in and coming out. The sum is left to
        the next norm, which fuses it."""


@dataclass(frozen=True)
class Block:
    attention_norm: RMSNorm | None
    attention: Mixer
    mlp_norm: RMSNorm | None
    mlp: FeedForward
    # These apply to what attention and the MLP add to the residual.
    attention_output_norm: RMSNorm | None = None
    mlp_output_norm: RMSNorm | None = None
    residual_scale: float = 1.0

    @property
    def layers(self) -> tuple[Mixer | FeedForward, ...]:
        return self.attention, self.mlp

    def __call__(
        self, x: Tensor, residual: Tensor | None, context: ForwardContext
    ) -> tuple[Tensor, Tensor]:
        x, residual = self._input(x, residual, self.attention_norm, context)
        x = self._output(self.attention(x, context), self.attention_output_norm, context)
        x, residual = self._input(x, residual, self.mlp_norm, context)
        return self._output(self.mlp(x, context), self.mlp_output_norm, context), residual

    def _input(
        self, x: Tensor, residual: Tensor | None, norm: RMSNorm | None, context: ForwardContext
    ) -> tuple[Tensor, Tensor]:
        if norm:
            return context.add_rms_norm(x, residual, norm)
        hidden = summed(x, residual)
        return hidden, hidden

    def _output(self, x: Tensor, norm: RMSNorm | None, context: ForwardContext) -> Tensor:
        return scaled(context.add_rms_norm(x, None, norm)[0] if norm else x, self.residual_scale)


@dataclass(frozen=True)
class OneLayerBlock:
    norm: RMSNorm
    layer: Mixer | FeedForward

    @property
    def layers(self) -> tuple[Mixer | FeedForward, ...]:
        return (self.layer,)

    def __call__(
        self, x: Tensor, residual: Tensor | None, context: ForwardContext
    ) -> tuple[Tensor, Tensor]:
        x, residual = context.add_rms_norm(x, residual, self.norm)
        return self.layer(x, context), residual


@dataclass(frozen=True)
class ScaledBlock:
    """A block, and then a stored factor on the whole hidden state."""

    block: Block
    factor: WeightSpec

    @property
    def layers(self) -> tuple[Mixer | FeedForward, ...]:
        return self.block.layers

    def __call__(
        self, x: Tensor, residual: Tensor | None, context: ForwardContext
    ) -> tuple[Tensor, None]:
        return summed(*self.block(x, residual, context)) * context.weight(self.factor, x), None


def summed(x: Tensor, residual: Tensor | None) -> Tensor:
    return x if residual is None else x + residual


def scaled(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else x * factor
