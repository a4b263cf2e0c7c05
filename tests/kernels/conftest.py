"""The same kernel tests run on the CPU back end, on a GPU and in Triton's interpreter."""

import os
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch

from rollout.kernels.backend import Backend
from rollout.kernels.layout import PAGE, LayerCache
from rollout.kernels.registry import backend_for

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"


@dataclass(frozen=True)
class Target:
    ops: Backend
    device: str
    dtype: torch.dtype
    small: bool  # The interpreter takes milliseconds per program.

    def randn(self, *shape, seed=0, scale=1.0, dtype=None):
        values = torch.randn(shape, generator=torch.Generator().manual_seed(seed)) * scale
        return values.to(self.device, dtype or self.dtype)

    def tensor(self, values, dtype=torch.float32):
        return torch.as_tensor(values, dtype=dtype).to(self.device)

    def cache(self, pages, kv_heads, dim, fp8=False):
        """Full of NaN, as unwritten memory may be."""
        pools = torch.full((2, pages, kv_heads, PAGE, dim), torch.nan, device=self.device)
        scales = pools.new_full((pages, kv_heads, 2, PAGE), torch.nan, dtype=self.dtype)
        return LayerCache(
            *pools.to(self.ops.kv_dtype(self.dtype, fp8=fp8)), scales if fp8 else None
        )

    def keys_of(self, cache):
        """As [pages, kv heads, PAGE, dim], which the CPU back end stores transposed."""
        is_transposed = self.device == "cpu" and not self.small
        return cache.keys.view(cache.keys.mT.shape).mT if is_transposed else cache.keys

    def assert_close(self, actual, exact):
        """Within a few roundings of a float64 result."""
        error = (actual.double() - exact).norm() / exact.norm()
        assert error < max(2 * torch.finfo(actual.dtype).eps, 2e-6)


def _targets():
    if INTERPRETED:
        return ["interpreter-float16"]  # NumPy, which the interpreter runs on, has no bfloat16.
    on_gpu = [f"cuda-{dtype}" for dtype in ("bfloat16", "float16", "float32")]
    return [
        "cpu-float32",
        "cpu-bfloat16",
        *(pytest.param(t, marks=pytest.mark.gpu) for t in on_gpu),
    ]


def _target(name, fp8_weights=False):
    place, dtype = name.split("-")
    if place == "interpreter":
        from rollout.kernels.triton import backend
        from rollout.kernels.triton.gemm.tiling import Card

        ops = backend(Card(4, 232448), fp8_weights=fp8_weights)
        return Target(ops, "cpu", getattr(torch, dtype), small=True)
    return Target(backend_for(torch.device(place)), place, getattr(torch, dtype), small=False)


@pytest.fixture(params=_targets())
def target(request):
    return _target(request.param)


@pytest.fixture(
    params=["interpreter"] if INTERPRETED else ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
)
def logits_target(request):
    """For the operations on logits, which are float32 in any engine."""
    return _target(f"{request.param}-float32")


@pytest.fixture(scope="session", autouse=INTERPRETED)
def quick_interpreter():
    """Triton's interpreter patches the language anew at every call, and computes overflow checks
    that it then drops. Without those it takes less than half the time."""
    from triton.runtime import interpreter

    patch_language, modules = interpreter._patch_lang, set()

    def once_for_a_module(function):
        if function.__module__ not in modules:
            modules.add(function.__module__)
            patch_language(function)
        return interpreter._LangPatchScope()

    builder = interpreter.interpreter_builder
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(interpreter, "_patch_lang", once_for_a_module)
        patch.setattr(builder, "options", replace(builder.options, sanitize_overflow=False))
        yield


@pytest.fixture
def exact_interpreter(monkeypatch):
    """Triton's interpreter sums a product in an order that follows its shape, and does not round
    to the nearest FP8 or bfloat16. With this it does neither."""
    if not INTERPRETED:
        return
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    convert = InterpreterBuilder.create_fp_to_fp

    def values(handle):
        if handle.dtype.scalar != tl.float8e4nv:
            return handle.data.astype(np.float32)
        return torch.tensor(handle.data).view(torch.float8_e4m3fn).float().numpy()

    def dot(builder, left, right, acc, *precision):
        total = acc.data.copy()
        for column, row in zip(values(left).T, values(right), strict=True):
            total += np.outer(column, row)
        return TensorHandle(total, acc.dtype.scalar)

    def rounded(builder, source, kind, mode):
        if kind.scalar != tl.float8e4nv:
            return convert(builder, source, kind, mode)
        codes = torch.tensor(source.data).to(torch.float8_e4m3fn)
        return TensorHandle(codes.view(torch.uint8).numpy(), kind.scalar)

    def narrowed(builder, source, kind):
        if kind.scalar != tl.bfloat16:
            return builder.cast_impl(source, kind)
        halves = torch.tensor(source.data).bfloat16()
        return TensorHandle(halves.view(torch.uint16).numpy(), kind.scalar)

    monkeypatch.setattr(InterpreterBuilder, "create_dot", dot)
    monkeypatch.setattr(InterpreterBuilder, "create_fp_trunc", narrowed)
    monkeypatch.setattr(InterpreterBuilder, "create_fp_to_fp", rounded)
