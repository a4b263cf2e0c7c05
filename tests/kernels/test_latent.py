"""What MLA does before and after attention."""

import pytest
import torch
import torch.nn.functional as F

from rollout.kernels.layout import LatentWeights


@pytest.mark.parametrize("interleaved", [False, True])
def test_absorb_and_store(target, interleaved):
    positions, slots = (target.tensor(x, torch.int32) for x in ([0, 5, 99], [130, 7, 64]))
    queries, compressed = target.randn(3, 5 * 88 + 96).tensor_split([5 * 88], 1)
    queries, cache = queries.unflatten(1, (5, 88)), target.cache(3, 1, 96)
    key_up, gain = target.randn(5, 104, 80, seed=1)[:, :72], target.randn(80, seed=2)
    angles = target.randn(100, 8, seed=3, dtype=torch.float32)
    table, weights = torch.cat((angles.cos(), angles.sin()), 1), LatentWeights(key_up, gain, 1e-6)
    absorbed = target.ops.absorb_and_store(
        queries, compressed, table, positions, slots, cache, weights, interleaved
    )

    def turned(x):
        pairs, axis = (x.unflatten(2, (8, 2)), 3) if interleaved else (x.unflatten(2, (2, 8)), 2)
        turn = torch.complex(*table[positions, None].double().chunk(2, -1))
        result = torch.complex(*pairs.double().unbind(axis)) * turn
        return torch.stack((result.real, result.imag), axis).flatten(2)

    plain = torch.einsum("thd,hdl->thl", queries[..., :72].double(), key_up.double())
    target.assert_close(absorbed[..., :80], plain)
    target.assert_close(absorbed[..., 80:], turned(queries[..., 72:]))
    normed = F.rms_norm(compressed[:, :80].double(), (80,), gain.double(), 1e-6)
    stored = torch.cat((normed, turned(compressed[:, None, 80:])[:, 0]), 1)
    target.assert_close(cache.keys.flatten(0, 2)[slots].to(target.dtype), stored)
    assert cache.keys.isfinite().sum() == 3 * 96


@pytest.mark.parametrize("transposed", [False, True])
def test_a_head_linear_does_not_depend_on_the_batch_or_the_other_heads(target, transposed):
    x, weight = target.randn(40 if target.small else 600, 3, 192), target.randn(3, 192, 192, seed=1)
    weight = weight.mT if transposed else weight
    whole = target.ops.head_linear(x, weight)
    target.assert_close(whole, torch.einsum("thi,hoi->tho", x.double(), weight.double()))
    for tokens in () if target.small else (1, 32, 33, 512):
        assert torch.equal(target.ops.head_linear(x[-tokens:, 1:], weight[1:]), whole[-tokens:, 1:])
