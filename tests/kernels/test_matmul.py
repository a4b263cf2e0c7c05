import pytest
import torch
import torch.nn.functional as F

from rollout import EngineStateError
from rollout.kernels.cpu import matmul as cpu_matmul

ROW_COUNTS = sorted({max(1, 2**power + step) for power in range(11) for step in (-1, 0, 1)})
SHAPES = [
    (1, 16, 8),
    (20, 96, 264),
    (37, 208, 136),
    (300, 82, 72),
    (300, 400, 72),
    (200, 880, 72),
    (100, 700, 72),
    (250, 690, 72),
]


@pytest.mark.parametrize("with_bias", [False, True])
@pytest.mark.parametrize(("rows", "columns", "depth"), SHAPES)
def test_products_match_float64(target, rows, columns, depth, with_bias):
    x, weight = target.randn(rows, depth), target.randn(columns, depth, seed=1, scale=0.1)
    bias = target.randn(columns, seed=2) if with_bias else None
    exact = x.double() @ weight.double().T
    logits = target.ops.logits(x, weight)
    assert logits.dtype == torch.float32
    target.assert_close(logits, exact)
    exact = exact + bias.double() if with_bias else exact
    target.assert_close(target.ops.linear(x, weight, bias), exact)
    gated = F.silu(exact[:, 0::2]) * exact[:, 1::2]
    target.assert_close(target.ops.gated_linear(x, weight, bias), gated)


@pytest.mark.parametrize("gelu", [False, True])
def test_the_gate_alone_has_the_fused_bits_and_the_right_gradient(target, gelu):
    x, weight = target.randn(5, 72), target.randn(2 * 1100, 72, seed=1, scale=0.3)
    both, gradient = target.ops.linear(x, weight, None), target.randn(5, 1100, seed=2)
    assert torch.equal(target.ops.gate(both, gelu), target.ops.gated_linear(x, weight, None, gelu))
    exact = both.double().requires_grad_()
    gates = F.gelu(exact[:, 0::2], approximate="tanh") if gelu else F.silu(exact[:, 0::2])
    (result := gates * exact[:, 1::2]).backward(gradient.double())
    target.assert_close(target.ops.gate(both, gelu), result.detach())
    target.assert_close(target.ops.gate_gradient(both, gradient, gelu), exact.grad)


@pytest.mark.parametrize(
    ("columns", "depth"), [(960, 576), (2048, 6144), (12288, 2048), (9002, 640), (24570, 640)]
)
def test_a_row_has_the_same_bits_in_any_batch(target, columns, depth):
    if target.small or (target.device == "cpu" and depth > 576):
        pytest.skip("too slow here")
    x, weight = target.randn(4100, depth), target.randn(columns, depth, seed=1, scale=0.02)
    logits, gated = target.ops.logits(x, weight), target.ops.gated_linear(x, weight, None)
    for rows in ROW_COUNTS:
        some = slice(rows % 7, rows % 7 + rows)
        assert torch.equal(target.ops.logits(x[some], weight), logits[some]), rows
        assert torch.equal(target.ops.linear(x[some], weight, None), logits[some].to(x.dtype)), rows
        assert torch.equal(target.ops.gated_linear(x[some], weight, None), gated[some]), rows


def test_the_cpu_falls_back_to_tiles_where_taller_calls_differ(monkeypatch):
    x, weight = torch.randn(70, 64), torch.randn(32, 64)
    expected, product = cpu_matmul.Matmul().logits(x, weight), cpu_matmul._product
    monkeypatch.setattr(
        cpu_matmul, "_product", lambda x, w: product(x, w) * (1 + 2**-22 * (len(x) > 16))
    )
    assert torch.equal(cpu_matmul.Matmul().logits(x, weight), expected)


def test_the_cpu_refuses_reduced_precision(monkeypatch):
    monkeypatch.setattr(cpu_matmul, "_product", lambda x, w: w @ x.bfloat16().float().T)
    with pytest.raises(EngineStateError, match="set_float32_matmul_precision"):
        cpu_matmul.Matmul().logits(torch.randn(3, 64), torch.randn(32, 64))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_cublas_serves_only_where_it_has_our_bits(dtype, monkeypatch):
    from rollout.kernels.triton.gemm import cublas
    from tests.kernels.conftest import _target

    target = _target(f"cuda-{dtype}")
    x, weight = target.randn(320, 12288), target.randn(4096, 12288, seed=1, scale=0.02)
    plain, gated = target.ops.linear(x, weight, None), target.ops.gated_linear(x, weight, None)

    def verdicts():
        ops = cublas.with_cublas(target.ops)
        for rows in (1, 16, 96, 128, 160, 256, 320):
            assert torch.equal(ops.linear(x[:rows], weight, None), plain[:rows]), rows
            assert torch.equal(ops.gated_linear(x[:rows], weight, None), gated[:rows]), rows
        return list(ops.linear.__self__._agrees.values())

    def split_in_two(self, x, weight):
        halves = zip(x.chunk(2, 1), weight.chunk(2, 1), strict=True)
        return sum(target.ops.logits(a.contiguous(), b.contiguous()) for a, b in halves).to(x.dtype)

    monkeypatch.setattr(cublas, "_LEAST_ROWS", 1)  # With few rows, cuBLAS does split the depth.
    print(real := verdicts())
    assert any(real)
    monkeypatch.setattr(cublas._Products, "_multiply", split_in_two)
    assert verdicts() == [False] * 7
