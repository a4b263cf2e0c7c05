"""The layers that families compose. They hold `WeightSpec`s; a forward context has the tensors."""

from rollout.engine.models.layers.attention import Attention
from rollout.engine.models.layers.decoder import Block, Decoder, ForwardContext
from rollout.engine.models.layers.delta_net import GatedDeltaNet
from rollout.engine.models.layers.experts import ClampedExperts, Experts
from rollout.engine.models.layers.latent_attention import LatentAttention
from rollout.engine.models.layers.linear import Linear
from rollout.engine.models.layers.mlp import GatedMLP
from rollout.engine.models.layers.moe import MoE
from rollout.engine.models.layers.norm import RMSNorm
from rollout.engine.models.layers.router import SigmoidRouter

__all__ = [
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
    "MoE",
    "RMSNorm",
    "SigmoidRouter",
]
