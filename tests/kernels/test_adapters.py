import pytest
import torch

from rollout.kernels.layout import LowRank


@pytest.mark.parametrize(("tokens", "depth"), [(1, 72), (30, 2120), (4000, 1096)])
def test_each_token_gets_its_own_adapter_or_none(target, tokens, depth):
    tokens = min(tokens, 70) if target.small else tokens
    x, base = target.randn(tokens, depth), target.randn(tokens, 136, seed=1)
    down, up = target.randn(3, 48, depth, seed=2, scale=0.1), target.randn(3, 136, 48, seed=3)
    down[0, 16:], up[0, :, 16:], down[1], up[1] = 0, 0, torch.nan, torch.nan
    slot_of = target.tensor([0, 3, 2, 2, 3] * 800, torch.int32)[:tokens]
    adapt, adapters = target.ops.plan_adapters(slot_of, 3), LowRank(down, up, [16, 48, 48])
    out = adapt(x, adapters, base)
    assert torch.equal(adapt(x, adapters, base, False), target.ops.gate(out, False))

    has_one = slot_of < 3
    own = slot_of[has_one].long()
    change = torch.einsum(
        "ti,tri,tor->to", x[has_one].double(), down[own].double(), up[own].double()
    )
    target.assert_close(out[has_one], base[has_one].double() + change)
    assert torch.equal(out[~has_one], base[~has_one])
    if not target.small:  # With no padding, no neighbour and no other slot.
        tight = LowRank(down[:1, :16].contiguous(), up[:1, :, :16].contiguous(), [16])
        assert torch.equal(
            target.ops.plan_adapters(slot_of[:1], 1)(x[:1], tight, base[:1]), out[:1]
        )


@pytest.mark.parametrize("tokens", [1, 64, 700])
def test_overlapping_the_base_product_changes_no_bit(target, tokens):
    """Each product reads the result before it, so a kernel that starts too early shows."""
    tokens, width, depth = (min(tokens, 3), 64, 2) if target.device == "cpu" else (tokens, 2048, 20)
    weight = target.randn(width, width, seed=1, scale=width**-0.5)
    down, up = (target.randn(1, *each, seed=2, scale=0.03) for each in ((16, width), (width, 16)))
    adapt = target.ops.plan_adapters(target.tensor([0] * tokens, torch.int32), 1)

    def chain(x, overlap):
        for _ in range(depth):
            x = adapt(x, LowRank(down, up, [16]), target.ops.linear(x, weight, None), None, overlap)
        return x

    x = target.randn(tokens, width)
    expected = chain(x, False)
    assert torch.equal(chain(x, True), expected)
    if x.is_cuda:  # Only a graph launches them closely enough to overlap.
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            replayed = chain(x, True)
        graph.replay()
        assert torch.equal(replayed, expected)
