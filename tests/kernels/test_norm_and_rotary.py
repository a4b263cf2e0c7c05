import pytest
import torch
import torch.nn.functional as F

from rollout.kernels.layout import PAGE, HeadNorm, RopeStyle


@pytest.mark.parametrize("width", [72, 4096])
def test_add_rms_norm(target, width):
    x, residual = target.randn(9, width), target.randn(9, width, seed=1)
    gain = target.randn(width, seed=2)
    normed, total = target.ops.add_rms_norm(x, residual, gain, 1e-6)
    assert torch.equal(total, x + residual)
    target.assert_close(normed, F.rms_norm(total.double(), (width,), gain.double(), 1e-6))
    alone, _ = target.ops.add_rms_norm(x[4:5], residual[4:5], gain, 1e-6)
    assert torch.equal(alone, normed[4:5])
    target.assert_close(target.ops.add_rms_norm(total, None, gain, 1e-6)[0], normed.double())
    from_one = F.rms_norm(x.double(), (width,), gain.double() + 1, 1e-6)
    target.assert_close(target.ops.add_rms_norm(x, None, gain, 1e-6, 1.0)[0], from_one)
    columns = torch.cat((x, total, x), 1)[:, width : 2 * width]
    assert torch.equal(target.ops.add_rms_norm(columns, None, gain, 1e-6)[0], normed)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "rotated", "offset"),
    [(9, 3, 24, 24, None), (4, 2, 128, 128, 0.0), (4, 1, 256, 256, 1.0), (4, 1, 256, 64, 1.0)],
)
def test_rotate_and_store(target, heads, kv_heads, dim, rotated, offset):
    normed = offset is not None
    positions = target.tensor([0, 5, 63, 64, 99], torch.int32)
    slots = target.tensor([130, 7, 63, 64, 191], torch.int32)
    qkv = target.randn(5, (heads + 2 * kv_heads) * dim)
    angles = target.randn(100, rotated // 2, seed=1, dtype=torch.float32)
    table = torch.cat((angles.cos(), angles.sin()), 1)
    gains = target.randn(dim, seed=2), target.randn(dim, seed=3)
    norm = HeadNorm(*gains, 1e-6, offset) if normed else None
    cache = target.cache(3, kv_heads, dim)
    queries = target.ops.rotate_and_store(qkv, table, positions, slots, cache, norm)

    def expected(x, gain):
        x = F.rms_norm(x, (dim,), gain.double() + offset, 1e-6) if normed else x
        turn = torch.complex(*table[positions, None].double().chunk(2, -1))
        turned = torch.complex(*x[..., :rotated].chunk(2, -1)) * turn
        return torch.cat((turned.real, turned.imag, x[..., rotated:]), -1)

    q, k, v = qkv.double().view(5, -1, dim).split((heads, kv_heads, kv_heads), 1)
    target.assert_close(queries, expected(q, norm and norm.query))
    keys = target.keys_of(cache)[slots // PAGE, :, slots % PAGE]
    target.assert_close(keys.to(target.dtype), expected(k, norm and norm.key))
    assert torch.equal(cache.values[slots // PAGE, :, slots % PAGE].double(), v)
    for pool in cache[:2]:
        assert pool.isfinite().sum() == 5 * kv_heads * dim


@pytest.mark.parametrize("style", [RopeStyle(interleaved=True), RopeStyle(growth=0.1, period=30)])
def test_a_style_of_rope_and_its_gradient(target, style):
    positions = target.tensor([0, 29, 30, 63], torch.int32)
    qkv, cache = target.randn(4, 5 * 32), target.cache(1, 1, 32)
    angles = target.randn(64, 8, seed=1, dtype=torch.float32)
    table = torch.cat((angles.cos(), angles.sin()), 1)
    queries = target.ops.rotate_and_store(qkv, table, positions, positions, cache, None, style)

    exact = qkv.double().view(4, 5, 32).requires_grad_()
    pairs = torch.arange(16).view(8, 2).T if style.interleaved else torch.arange(16).view(2, 8)
    turn = torch.complex(*table[positions, None].double().chunk(2, -1))
    turned, results = torch.complex(*exact[:, :4, pairs].unbind(2)) * turn, exact.clone()
    results[:, :4, pairs] = torch.stack((turned.real, turned.imag), 2)
    results[:, :3] *= 1 + style.growth * (positions // style.period).double().log1p()[:, None, None]
    target.assert_close(queries, results[:, :3])
    target.assert_close(target.keys_of(cache)[0, 0, positions].to(target.dtype), results[:, 3])

    of_results = target.randn(4, 5, 32, seed=2)
    results.backward(of_results.double())
    gradients = [each.contiguous() for each in of_results.split((3, 1, 1), 1)]
    (of_qkv,) = target.ops.rotate_gradient(qkv, table, positions, None, gradients, style)
    target.assert_close(of_qkv.to(target.dtype), exact.grad.flatten(1))


def test_the_value_norm_and_its_gradient(target):
    qkv, cache, at = (
        target.randn(2, 9 * 24),
        target.cache(1, 3, 24),
        target.tensor([0, 1], torch.int32),
    )
    table, gains = target.randn(2, 24, dtype=torch.float32), target.randn(2, 24, seed=1)
    norm, gradients = HeadNorm(*gains, 1e-6, values=True), target.randn(3, 2, 3, 24, seed=2)
    target.ops.rotate_and_store(qkv, table, at, at, cache, norm)
    values = qkv.double().view(2, 9, 24)[:, 6:].requires_grad_()
    normed = F.rms_norm(values, (24,), eps=1e-6)
    target.assert_close(cache.values[0, :, :2].transpose(0, 1).to(target.dtype), normed)
    normed.backward(gradients[2].double())
    of_qkv = target.ops.rotate_gradient(qkv, table, at, norm, list(gradients))[0]
    target.assert_close(of_qkv.view(2, 9, 24)[:, 6:].to(target.dtype), values.grad)


def test_a_head_has_the_same_bits_among_fewer_heads(target):
    tokens, dim = 4 if target.small else 4096, 128
    qkv, table = target.randn(tokens, 48, dim), target.randn(1, dim, dtype=torch.float32)
    slots, norm = target.tensor(range(tokens), torch.int32), HeadNorm(*target.randn(2, dim), 1e-6)

    def first_heads(qkv, kv_heads):
        cache = target.cache(-(-tokens // PAGE), kv_heads, dim)
        queries = target.ops.rotate_and_store(qkv.flatten(1), table, slots * 0, slots, cache, norm)
        return torch.cat((queries[:, 0], target.keys_of(cache)[slots // PAGE, 0, slots % PAGE]))

    assert torch.equal(first_heads(qkv, 8), first_heads(qkv[:, [0, 32, 40]], 1))
