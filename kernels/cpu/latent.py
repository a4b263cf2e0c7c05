"""What multi-head latent attention (MLA) does before and after attention itself."""

import torch
from torch import Tensor

from rollout.kernels.backend import Backend
from rollout.kernels.cpu.norm import rms_norm
from rollout.kernels.cpu.rope import rotated
from rollout.kernels.layout import LatentWeights, LayerCache


def head_linear(backend: Backend, x: Tensor, weight: Tensor) -> Tensor:
    pairs = zip(x.unbind(1), weight, strict=True)
    return torch.stack([backend.linear(a.contiguous(), b.contiguous(), None) for a, b in pairs], 1)


def absorb_and_store(
    backend: Backend,
    queries: Tensor,
    compressed: Tensor,
    cos_sin: Tensor,
    positions: Tensor,
    slot_mapping: Tensor,
    cache: LayerCache,
    weights: LatentWeights,
    interleaved: bool,
) -> Tensor:
    (_, plain, latent), angles = weights.key_up.shape, cos_sin.index_select(0, positions)
    turning = torch.cat((queries[..., plain:], compressed[:, None, latent:]), 1)
    turned = rotated(turning.float(), angles, interleaved).to(queries.dtype)
    normed = rms_norm(compressed[:, :latent], weights.gain, weights.eps, 0.0).to(queries.dtype)
    cache.keys.flatten(0, 2)[slot_mapping] = torch.cat((normed, turned[:, -1]), 1).float()
    absorbed = backend.head_linear(queries[..., :plain], weights.key_up.mT)
    return torch.cat((absorbed, turned[:, :-1]), 2)
