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
