"""Times the GPU kernels one by one against cuBLAS and FlashInfer, and prints Markdown tables."""

import argparse
import statistics
from collections.abc import Callable
from importlib.util import find_spec
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from rollout.benchmarks.systems import model_path, text_config
from rollout.engine.models.layers import Attention, LatentAttention
from rollout.engine.models.registry import build_model
from rollout.kernels.backend import Backend
from rollout.kernels.fp8 import BLOCK, Fp8Rows, Fp8Weight, quantise_rows, quantise_weight
from rollout.kernels.layout import PAGE, Heads, LayerCache, Spans
from rollout.kernels.registry import backend_for

_ROWS = (1, 64, 256, 8192)
_CALLS = 8  # Each on its own weights or KV, so that none finds them in L2.
_MAX_LENGTH = 32_768


def microseconds(call: Callable[[int], object]) -> float:
    """Per call, inside a CUDA graph: the median of five replays."""
    call(0)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for nth in range(_CALLS):
            call(nth)
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(6)]
    for mark in marks:
        graph.replay()
        mark.record()
    torch.cuda.synchronize()
    return float(statistics.median(a.elapsed_time(b) for a, b in pairwise(marks))) * 1e3 / _CALLS


def random(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def time_product(product: Callable[..., object], rows: int, columns: int, depth: int) -> str:
    x, weights = random(rows, depth), random(_CALLS, columns, depth).mul_(0.02)
    ours = microseconds(lambda nth: product(x, weights[nth], None))
    return f"{ours:.1f} / {microseconds(lambda nth: x @ weights[nth].T):.1f}"


def time_fp8_product(_: object, rows: int, columns: int, depth: int) -> str:
    """Both get their input quantised already. Torch needs its rows in fours."""
    from rollout.kernels.triton.gemm.fp8_matmul import fp8_matmul
    from rollout.kernels.triton.gemm.tiling import Card

    x, card = quantise_rows(random(-(-rows // 4) * 4, depth)), Card.current()
    quantised = (quantise_weight(each) for each in random(_CALLS, columns, depth))
    weights = [Fp8Weight(codes, scales.contiguous(), BLOCK) for codes, scales in quantised]
    own, x_scales = Fp8Rows(x.codes[:rows], x.scales[:rows]), x.scales.T.contiguous().T
    by_block = [(each.codes.T, each.scales[::BLOCK].contiguous().T) for each in weights]

    def scaled_mm(nth: int) -> object:
        codes, scales = by_block[nth]
        return torch._scaled_mm(x.codes, codes, x_scales, scales, out_dtype=torch.bfloat16)

    ours = microseconds(lambda nth: fp8_matmul(card, own, weights[nth], None, torch.bfloat16))
    return f"{ours:.1f} / {microseconds(scaled_mm):.1f}"


def print_products(
    backend: Backend, config: Any, layer: Attention | LatentAttention, *, fp8: bool = False
) -> None:
    hidden, inner = config.hidden_size, config.intermediate_size
    first, *_, last = (each.weight.shape for each in layer.linears)
    products: dict[str, tuple[Callable[..., object], int, int]] = {
        "qkv": (backend.linear, first[0], hidden),
        "output": (backend.linear, hidden, last[1]),
        "gate and up": (backend.gated_linear, 2 * inner, hidden),
        "down": (backend.linear, hidden, inner),
    }
    time, other = (time_fp8_product, "torch in FP8") if fp8 else (time_product, "cuBLAS")
    print(f"| Ours / {other}, µs, by rows |", " | ".join(f"{rows:,}" for rows in _ROWS), "|")
    print("|---" * (1 + len(_ROWS)) + "|")
    for name, (product, columns, depth) in products.items():
        cells = (time(product, rows, columns, depth) for rows in _ROWS)
        print(f"| {name}, {columns:,} x {depth:,} |", " | ".join(cells), "|")


def batch(lengths: list[int], *, prefill: bool = False, group: int = 1, shared: int = 0) -> Spans:
    """Each `group` of neighbouring rows shares its first `shared` tokens."""
    ends, tiles = np.array(lengths), -(-max(lengths) // PAGE)
    pages = np.arange(len(ends) * tiles).reshape(-1, tiles)
    pages[:, : shared // PAGE] = pages[::group, : shared // PAGE].repeat(group, 0)
    pages[np.arange(tiles) * PAGE >= ends[:, None]] = 0
    dense = np.unique(pages, return_inverse=True)[1].reshape(pages.shape).astype(np.int32)
    counts = ends if prefill else np.ones_like(ends)
    return Spans(ends - counts, counts, dense[None])


def time_attention(backend: Backend, heads: Heads, spans: Spans) -> float:
    pages = int(spans.block_tables.max()) + 1
    words = backend.workspace_words(heads, len(spans.counts), _MAX_LENGTH, 1, max(pages, 8192))
    workspace = torch.empty(words, dtype=torch.int32, device="cuda")
    attend = backend.plan_attention(spans, heads, workspace, _MAX_LENGTH)
    pools = random(_CALLS, 2, pages, heads.kv, PAGE, heads.dim)
    queries = random(int(spans.counts.sum()), heads.query, heads.dim)
    out = random(*queries.shape[:2], heads.value_dim)
    return microseconds(lambda nth: attend(queries, LayerCache(*pools[nth]), None, out))


def time_flashinfer(backend: Backend, heads: Heads, spans: Spans) -> str:
    if heads.latent:
        return ""
    if not find_spec("flashinfer"):
        return "not installed"
    from rollout.kernels.flashinfer import with_flashinfer

    return f"{time_attention(with_flashinfer(backend, torch.bfloat16, [None]), heads, spans):.1f}"


def print_attention(backend: Backend, heads: Heads) -> None:
    batches = {
        "Decode, 1 row of 4,096 tokens": batch([4096]),
        "Decode, 1 row of 32,768": batch([32_768]),
        "Decode, 128 rows of 2,048": batch([2048] * 128),
        "Decode, 128 rows of 32 to 4,096": batch(list(range(32, 4097, 32))),
        "Decode, 32 groups of 8 that share 512 of 768": batch([768] * 256, group=8, shared=512),
        "Decode, 16 groups of 16 that share 4,096 of 4,224": batch(
            [4224] * 256, group=16, shared=4096
        ),
        "Prefill, 16 rows of 512": batch([512] * 16, prefill=True),
        "Prefill, 4 rows of 4,096": batch([4096] * 4, prefill=True),
    }
    print("| Attention, µs | Ours | FlashInfer |\n|---|---|---|")
    for name, spans in batches.items():
        ours = time_attention(backend, heads, spans)
        print(f"| {name} | {ours:.1f} | {time_flashinfer(backend, heads, spans)} |")


def print_what_absorbing_costs(backend: Backend, layer: LatentAttention) -> None:
    """Against the expanded form, with a key and a value for each head, that others prefill with."""
    heads = layer.heads
    dim = max(layer.plain_dim + heads.dim - heads.value_dim, layer.value_dim)
    print("| MLA's prefill attention, µs | Absorbed | Expanded |\n|---|---|---|")
    for rows, length in ((16, 512), (4, 4096), (1, 16_384)):
        spans, forms = (
            batch([length] * rows, prefill=True),
            (heads, Heads(heads.query, heads.query, dim)),
        )
        cells = (f"{time_attention(backend, each, spans):.1f}" for each in forms)
        print(f"| {rows} of {length:,} |", " | ".join(cells), "|")


def main() -> None:
    parser = argparse.ArgumentParser("python -m rollout.benchmarks.kernels", description=__doc__)
    parser.add_argument("model", help="as for rollout bench")
    config = text_config(model_path(parser.parse_args().model))
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU")
    layer = build_model(config).attention_layers[0]
    backend = backend_for(torch.device("cuda"))
    print_products(backend, config, layer)
    print()
    print_attention(backend, layer.heads)
    if isinstance(layer, LatentAttention):
        print()
        print_what_absorbing_costs(backend, layer)
    if torch.cuda.get_device_capability() == (9, 0):
        print()
        print_products(backend, config, layer, fp8=True)


if __name__ == "__main__":
    main()
