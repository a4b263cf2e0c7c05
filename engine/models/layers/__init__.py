"""The layers that families compose. They hold `WeightSpec`s; a forward context has the tensors."""

from rollout.engine.models.layers.attention import Attention
from rollout.engine.models.layers.block import (
    AnyBlock,
    Block,
    ForwardContext,
    OneLayerBlock,
    ScaledBlock,
)
from rollout.engine.models.layers.decoder import Decoder
from rollout.engine.models.layers.delta_net import GatedDeltaNet
from rollout.engine.models.layers.experts import ClampedExperts, Experts
from rollout.engine.models.layers.latent_attention import LatentAttention
from rollout.engine.models.layers.linear import Linear
from rollout.engine.models.layers.mamba import Mamba2
from rollout.engine.models.layers.mlp import GatedMLP, SquaredReluMLP
from rollout.engine.models.layers.moe import MoE
from rollout.engine.models.layers.norm import RMSNorm
from rollout.engine.models.layers.parallel_moe import ParallelMoE
from rollout.engine.models.layers.recurrent import RecurrentLayer
from rollout.engine.models.layers.router import SigmoidRouter

__all__ = [
    "AnyBlock",
    "Attention",
    "Block",
    "ClampedExperts",
    "Decoder",
    "Experts",
    "ForwardContext",
    "GatedDeltaNet",
    "GatedMLP",
    "LatentAttention",
    "Linear",
    "Mamba2",
    "MoE",
    "OneLayerBlock",
    "ParallelMoE",
    "RMSNorm",
    "RecurrentLayer",
    "ScaledBlock",
    "SigmoidRouter",
    "SquaredReluMLP",
]
