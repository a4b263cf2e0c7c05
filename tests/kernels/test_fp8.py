"""Attention over an FP8 pool is attention over the values that the pool stands for."""

import numpy as np
import pytest
import torch

from rollout.kernels.cpu.fp8 import through_fp8
from rollout.kernels.layout import PAGE, Heads, Spans


def test_rounding_keeps_three_bits_at_any_size():
    sizes = torch.logspace(-2, 30, 33)[:, None]
    heads = torch.randn(33, 64, generator=torch.Generator().manual_seed(0)) * sizes
    rounded = through_fp8(heads)
    assert ((rounded - heads).abs() <= heads.abs() / 16 + 1e-4 * sizes).all()
    assert torch.equal(rounded.bfloat16().float(), rounded)
    assert torch.equal(through_fp8(heads[3:4]), rounded[3:4])
    assert not through_fp8(torch.zeros(1, 8)).any()
    assert not through_fp8(torch.tensor([[1, torch.nan], [1, torch.inf]])).isfinite().all(1).any()


@pytest.mark.parametrize(("heads", "window"), [(Heads(8, 2, 128), None), (Heads(16, 2, 48), 100)])
def test_it_equals_a_wide_pool_of_the_rounded_values(target, heads, window):
    """The inputs are rounded already, as Triton's interpreter does not round to nearest."""
    ops, pages = target.ops, np.arange(9, dtype=np.int32)[::-1]
    length = 130 if target.small else 530
    sizes = 4 ** target.randn(length, heads.query + 2 * heads.kv, 1, seed=1, scale=0.5)
    qkv = through_fp8(target.randn(length, len(sizes[0]), heads.dim) * sizes)
    qkv = through_fp8(qkv).to(target.dtype)  # A head that rounded up to 256 has a new scale.
    no_turn = target.tensor([[1.0] * (heads.dim // 2) + [0.0] * (heads.dim // 2)])
    slots = target.tensor(
        pages[np.arange(length) // PAGE] * PAGE + np.arange(length) % PAGE, torch.int32
    )
    rows = [(0, 1), *((length - k, 1) for k in range(1, 10)), (length - 25, 20)]
    starts, counts = np.array(rows).T
    spans = Spans(starts, counts, np.tile(pages, (1, len(starts), 1)))
    at = np.concatenate(
        [np.arange(start, start + n) for start, n in zip(starts, counts, strict=True)]
    )

    def attended(cache):
        queries = ops.rotate_and_store(qkv.flatten(1), no_turn, slots * 0, slots, cache, None)[at]
        workspace = slots.new_empty(ops.workspace_words(heads, len(starts), length, 1, 4096))
        out = torch.empty_like(queries, dtype=torch.float32)
        ops.plan_attention(spans, heads, workspace, length)(queries, cache, window, out)
        return out

    wide = attended(target.cache(9, heads.kv, heads.dim))
    assert wide.isfinite().all()
    assert torch.equal(attended(target.cache(9, heads.kv, heads.dim, fp8=True)), wide)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_the_gpu_rounds_as_the_cpu_does(dtype):
    from rollout.kernels.layout import LayerCache
    from rollout.kernels.registry import backend_for

    qkv = torch.randn(PAGE, 3, 128, device="cuda").mul_(9).to(dtype)
    pools = torch.zeros(2, 1, 1, PAGE, 128, device="cuda").to(torch.float8_e4m3fn)
    cache = LayerCache(*pools, qkv.new_zeros(1, 1, 2, PAGE))
    slots = torch.arange(PAGE, dtype=torch.int32, device="cuda")
    no_turn = (torch.arange(128, device="cuda") < 64).float()[None]
    backend_for(qkv.device).rotate_and_store(qkv.flatten(1), no_turn, slots * 0, slots, cache, None)
    stored = pools[:, 0, 0].float() * cache.scales[0, 0, :, :, None].float()
    assert torch.equal(stored.cpu(), through_fp8(qkv[:, 1:].cpu()).transpose(0, 1))
