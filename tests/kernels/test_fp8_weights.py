"""Products with FP8 weights: their rounding, their value, and bits that no batch changes."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from rollout.kernels.fp8 import Fp8Weight, dequantise, quantise_rows, quantise_weight
from rollout.kernels.layout import Heads, Spans

pytestmark = [pytest.mark.gate, pytest.mark.usefixtures("exact_interpreter")]


def weight_of(target, rows, depth, band=128, seed=1):
    """Its blocks differ in size. With a narrower band, its rows' scales do too."""
    sizes = 3 ** target.randn(-(-rows // 128), 1, 1, seed=seed).expand(-1, 128, 1).flatten(0, 1)
    codes, scales = quantise_weight(target.randn(rows, depth, seed=seed, scale=0.05) * sizes[:rows])
    scales = (
        scales * (1 + torch.arange(rows, device=target.device) % (2 if band > 2 else 7))[:, None]
    )
    return Fp8Weight(codes.contiguous(), scales.contiguous(), band)


def exact_product(x, weight):
    return (
        dequantise(*quantise_rows(x)).double() @ dequantise(weight.codes, weight.scales).double().T
    )


def assert_near(actual, exact):
    """The tensor cores keep about 13 bits of a block's sum."""
    assert (actual - exact).norm() / exact.norm() < max(2 * torch.finfo(actual.dtype).eps, 1e-3)


def same(first, second):
    pairs = zip(first, second, strict=True)
    return all(torch.equal(a.float().cpu(), b.float().cpu()) for a, b in pairs)


def test_each_block_fills_the_range_of_its_codes():
    x = torch.randn(200, 300, generator=torch.Generator().manual_seed(0))
    x[:128, 128:256] *= 1e4
    x[128:, :128] = 0
    for quantise, height in ((quantise_rows, 1), (quantise_weight, 128)):
        codes, scales = quantise(x)
        largest = F.max_pool2d(x.abs()[None], (height, 128), ceil_mode=True)[0]
        wanted = largest.repeat_interleave(height, 0)[:200] / 448
        torch.testing.assert_close(scales, wanted, rtol=2**-8, atol=1e-12)
        step = scales.repeat_interleave(128, 1)[:, :300] * 2**-10
        assert ((dequantise(codes, scales) - x).abs() <= x.abs() / 16 + step).all()
        for bad in (torch.nan, torch.inf):
            assert dequantise(*quantise(torch.tensor([[1, bad]]))).isnan().any()
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        once = quantise_weight(x.to(dtype))
        assert same(quantise_weight(dequantise(*once).to(dtype)), once)


def test_a_back_end_quantises_a_weight_as_plain_torch_does(target):
    weight = target.randn(200, 304) * 3 ** target.randn(200, 1, seed=1)
    weight[128:, :128] = 0
    assert same(target.ops.quantise_weight(weight), quantise_weight(weight.cpu()))
    for bad in (torch.nan, torch.inf)[: 0 if target.small else 2]:
        weight[3, 3] = bad
        assert dequantise(*target.ops.quantise_weight(weight))[3, 3].isnan()


@pytest.mark.parametrize(("columns", "depth", "band"), [(256, 384, 128), (200, 144, 2)])
def test_a_product_is_right_and_the_same_in_any_batch(target, columns, depth, band):
    if target.device == "cuda":  # So that every tiling is chosen.
        columns, depth = columns + 4096, depth + 1024
    weight, bias = weight_of(target, columns, depth, band), target.randn(columns, seed=2)
    x = target.randn(140 if target.small else 600, depth)
    x *= 2 ** target.randn(len(x), 1, seed=3)
    whole = target.ops.linear(x, weight, bias)
    assert_near(whole, exact_product(x, weight) + bias)
    for first, count in ((5, 1), (9, 17), (1, 40), (70, 70), (0, 200))[: 5 - target.small]:
        some = slice(first, first + count)
        assert torch.equal(target.ops.linear(x[some], weight, bias), whole[some])
    assert torch.equal(
        target.ops.gated_linear(x[:3], weight, bias, True), target.ops.gate(whole[:3], True)
    )


@pytest.mark.gpu
@pytest.mark.parametrize("target", ["cuda-bfloat16", "cuda-float16", "cuda-float32"], indirect=True)
@pytest.mark.parametrize(("rows", "columns"), [(4001, 2174), (4001, 2432), (250, 24_576)])
def test_programs_that_take_several_tiles_give_the_bits_of_small_products(target, rows, columns):
    weight, x = weight_of(target, columns, 656), target.randn(rows, 656)
    parts = [target.ops.linear(some, weight, None) for some in x.split(32)]
    assert torch.equal(target.ops.linear(x, weight, None), torch.cat(parts))


def test_experts_are_right_and_the_same_in_any_batch_or_shard(target):
    def stack(rows, depth, band):
        each = [weight_of(target, rows, depth, band, seed) for seed in range(3)]
        codes = torch.stack([own.codes.view(torch.uint8) for own in each]).view(each[0].codes.dtype)
        return Fp8Weight(codes, torch.stack([own.scales for own in each]), band)

    ops, gate_up, down = target.ops, stack(288, 160, 2), stack(160, 144, 128)
    x = target.randn(45 if target.small else 300, 160, scale=0.1)
    experts, shares = ops.route(target.randn(len(x), 3, dtype=torch.float32), 2, True, None)
    whole = ops.moe(x, experts, shares, gate_up, down)
    by_expert = []
    for expert in range(3):
        gates, ups = ops.linear(x, gate_up[expert], None).chunk(2, 1)
        inner = ops.gate(torch.stack((gates, ups), 2).flatten(1))
        by_expert.append(exact_product(inner, down[expert]))
    chosen = torch.stack(by_expert, 1).take_along_dim(experts.long()[..., None], 1)
    assert_near(whole, (chosen * shares[..., None]).sum(1))
    for count, gather in ((1, None), (3, torch.clone), (30, None), (100, None))[: 4 - target.small]:
        some = x[:count], experts[:count], shares[:count]
        assert torch.equal(ops.moe(*some, gate_up, down, gather), whole[:count])


def test_each_kernel_before_a_product_quantises_as_the_cpu_does(target):
    if target.device == "cpu" and not target.small:
        pytest.skip("the CPU back end quantises in the product")
    from rollout.kernels.triton import backend
    from rollout.kernels.triton.quantise import quantised

    x, weight = target.randn(3, 1168) * 5, weight_of(target, 400, 1168)
    spans = Spans(np.array([60, 0]), np.array([1, 5]), np.zeros((1, 2, 1), np.int32))

    def attended(ops, heads):
        cache = target.cache(1, heads.kv, heads.dim)
        for seed, pool in enumerate(cache[:2]):
            pool.copy_(target.randn(*pool.shape, seed=seed))
        workspace = target.tensor([0] * ops.workspace_words(heads, 2, 64, 1, 4), torch.int32)
        out = x.new_empty(6, heads.query * heads.dim)
        queries = target.randn(6, heads.query, heads.dim)
        ops.plan_attention(spans, heads, workspace, 64)(queries, cache, None, out)
        return out

    def outputs(ops):
        yield ops.add_rms_norm(x, x.flip(0), x[0], 1e-6)[0]
        yield ops.sigmoid_gate(x, x.flip(1))
        yield ops.gated_linear(x, weight, None, False)
        yield from (attended(ops, heads) for heads in (Heads(4, 2, 128), Heads(2, 2, 256)))

    fusing = backend(target.ops.products.card, fp8_weights=True)
    for plain, fused in zip(outputs(target.ops), outputs(fusing), strict=True):
        assert torch.equal(plain, fused)
        assert quantised(fused) is quantised(fused)  # So neither call was a pass of its own.
        assert same(quantised(fused), quantise_rows(plain.cpu()))
        assert same(quantised(plain.clone()), quantise_rows(plain.cpu()))
