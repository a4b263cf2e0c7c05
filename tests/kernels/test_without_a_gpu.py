"""What can be known of the Triton kernels on any machine: they compile, and they interpret."""

import itertools
import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from rollout.engine.execution.state_pool import StatePool
from rollout.kernels.batch import Draws, Processors
from rollout.kernels.fp8 import Fp8Weight
from rollout.kernels.layout import (
    PAGE,
    ClampedWeights,
    HeadNorm,
    Heads,
    LatentWeights,
    LayerCache,
    LowRank,
    RopeStyle,
    SigmoidRouting,
    Spans,
)
from rollout.kernels.recurrent import DeltaHeads, DeltaWeights, MambaHeads, MambaWeights, Runs
from rollout.kernels.tree import PrefixTree
from tests.kernels.sass import machine_code, unset_operands

triton = pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the GPU runs them for real")

HERE = Path(__file__).parent
_FP8_ONLY = "fp8|quantise|halves"
_WRITES = r"st\.global|cp\.async(?!\.bulk\.prefetch)"
# These read a work list, weights or a state before they wait. Their writes must still come after.
_NOT_EARLY = {"_expand": r"st\.global"} | dict.fromkeys(
    ("_chunk_states", "_make_records", "_gate_and_log"), _WRITES
)
_HOPPER_ONLY = {"_persistent_matmul", "_two_part_matmul", "_specialised_fp8_matmul"}


@pytest.fixture
def compiled(monkeypatch):
    """Makes every launch compile for a given architecture, and run nothing."""
    from triton.backends.compiler import GPUTarget
    from triton.runtime import JITFunction, driver

    kernels = []

    def build_for(architecture):
        stand_in = SimpleNamespace(
            get_current_device=lambda: architecture,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", architecture, 32),
        )
        monkeypatch.setattr(driver, "_active", stand_in)
        return kernels

    def compile_only(kernel, grid):
        return lambda *args, **options: kernels.append(kernel.warmup(*args, grid=grid, **options))

    monkeypatch.setattr(JITFunction, "__getitem__", compile_only)
    return build_for


def launch_everything(card, dtype, has_fp8=True):
    from rollout.kernels.triton import backend

    ops, vocab = backend(card), 151_936

    def empty(*shape, dtype=dtype):
        return torch.empty(shape, dtype=dtype)

    for rows, columns in itertools.product(
        (1, 32, 64, 128, 256, 4096), (2048, 4096, 12288, 24576, vocab)
    ):
        x, weight = empty(rows, 64), empty(columns, 64)
        ops.linear(x, weight, empty(columns))
        ops.gated_linear(x, weight, None)
        ops.logits(x, weight)
    ops.gate_gradient(empty(2, 64), ops.gate(empty(2, 64)))
    ops.add_rms_norm(empty(2, 4096), empty(2, 4096), empty(4096), 1e-6)
    ops.gated_linear(x, weight, None, True)
    ops.gate_gradient(empty(2, 64), ops.gate(empty(2, 64), True), True)
    ops.add_rms_norm(empty(2, 1152), None, empty(1152), 1e-6, 1.0)
    for tokens in (1, 20, 4096):
        experts, shares = ops.route(empty(tokens, 8, dtype=torch.float32), 8, True, None)
        ops.moe(empty(tokens, 2048), experts, shares, empty(8, 1536, 2048), empty(8, 2048, 768))
        if tokens != 20:
            stacks = empty(8, 2880, 5760), empty(8, 5760), empty(8, 2880, 2880), empty(8, 2880)
            ops.clamped_moe(empty(tokens, 2880), experts, shares, ClampedWeights(*stacks, 1.7, 7.0))
        adapters = LowRank(empty(2, 48, 2048), empty(2, 5120, 48), [48, 48])
        adapt = ops.plan_adapters(empty(tokens, dtype=torch.int32), 2)
        adapt(empty(tokens, 2048), adapters, empty(tokens, 5120), False, tokens > 1)

    ints = empty(3, dtype=torch.int32)
    spans = Spans(np.array([0, 0]), np.array([1, 2]), np.zeros((1, 2, 1), np.int32))
    shared = Spans(np.full(16, 512), np.ones(16, np.int64), np.zeros((1, 16, 9), np.int32))
    kinds = [(Heads(32, 8, 128), 0.0, None, False), (Heads(4, 1, 256), 1.0, 512, False)]
    for heads, offset, window, fp8 in kinds + [(Heads(32, 8, 128), 0.0, None, True)] * has_fp8:
        pools = empty(2, 2, heads.kv, PAGE, heads.dim, dtype=ops.kv_dtype(dtype, fp8=fp8))
        cache = LayerCache(*pools, empty(2, heads.kv, 2, PAGE) if fp8 else None)
        norm = HeadNorm(empty(heads.dim), empty(heads.dim), 1e-6, offset)
        qkv, table = (
            empty(3, (heads.query + 2 * heads.kv) * heads.dim),
            empty(9, heads.dim, dtype=torch.float32),
        )
        queries = ops.rotate_and_store(qkv, table, ints, ints, cache, norm)
        workspace = empty(ops.workspace_words(heads, 16, 640, 1, 160), dtype=torch.int32)
        for each in (spans, shared, replace(shared, width=4)):
            ops.plan_attention(each, heads, workspace, 640)(queries, cache, window, queries)
        tree = ops.plan_tree_attention(PrefixTree.packed(np.array([3])), heads, queries.device)
        lse = tree(queries, cache, window, queries)
        gradients = tree.gradients(queries, cache, window, queries, lse, queries)
        ops.rotate_gradient(qkv, table, ints, norm, gradients)

    ops.rotate_and_store(qkv, table[:, :32].contiguous(), ints, ints, cache, norm)
    ops.rotate_and_store(qkv, table, ints, ints, cache, None, RopeStyle(True, 0.1, 16384))
    heads, pool = Heads(20, 1, 576, 512, 0.06), empty(2, 1, PAGE, 576)  # Of GLM-4.7-Flash.
    cache, weights = LayerCache(pool, pool), LatentWeights(empty(20, 192, 512), empty(512), 1e-6)
    queries = ops.absorb_and_store(
        empty(3, 20, 256),
        empty(3, 576),
        table[:, :64].contiguous(),
        ints,
        ints,
        cache,
        weights,
        True,
    )
    workspace = empty(ops.workspace_words(heads, 16, 640, 1, 160), dtype=torch.int32)
    ops.plan_attention(spans, heads, workspace, 640)(queries, cache, None, empty(3, 20, 512))
    routing = SigmoidRouting(empty(256, dtype=torch.float32), 8, 4, 2.5)
    ops.route(empty(3, 256, dtype=torch.float32), 8, True, None, routing)
    ops.sigmoid_gate(x, x)
    ops.sigmoid_gate(x, x[:, :1], x)
    heads = DeltaHeads(16, 32, 128, 128, 4)
    weights = DeltaWeights(empty(heads.channels, 4), empty(32), empty(32), empty(128))
    states = StatePool.carve(lambda size, dtype: empty(*size, dtype=dtype), [heads], 1, 16, dtype)
    for entries, pool in ((2, states), (4, states), (8, states), (2, None)):
        runs = Runs.of(empty(7 * entries, dtype=torch.int32), entries, entries // 2)
        recur = ops.plan_recurrence(runs, ints, ints, pool and pool.bases)
        recur(empty(entries, sum(heads.columns)), heads, weights, 1e-6, pool and pool.layers[0])
    chunks = ops.plan_chunks(PrefixTree.packed(np.array([2])), ints.device)
    taps = weights.conv.requires_grad_()
    inputs = chunks.convolve(empty(2, heads.channels).requires_grad_(), taps)
    gates = empty(2, 2, 32, dtype=torch.float32)
    chunks.delta_rule(*inputs.view(2, -1, 128).split([16, 16, 32], 1), *gates).sum().backward()
    heads = MambaHeads(8, 64, 128, 64, 4)  # Of Nemotron 3 Nano.
    weights = MambaWeights(
        empty(heads.channels, 4), empty(heads.channels), *empty(3, 64), empty(4096)
    )
    states = StatePool.carve(lambda size, dtype: empty(*size, dtype=dtype), [heads], 1, 16, dtype)
    recur.mamba(empty(2, sum(heads.columns)), heads, weights, 1e-5, states.layers[0])
    ops.squared_relu(empty(2, 3712))

    logits, floats = empty(3, vocab, dtype=torch.float32), empty(3, dtype=torch.float32)
    state = empty(3, 3, dtype=torch.int64)
    cutoff = ops.cutoffs(logits, floats, ints, floats, floats)
    tokens, table = ops.draw(logits, floats, cutoff, state[:, :2]), logits.view(torch.int32)
    ops.draw(logits, floats, cutoff, state[:, :2], empty(vocab, dtype=torch.int64))
    ops.advance(state, Draws(*[ints] * 5), tokens, table)
    ops.next_inputs(empty(6, 3, dtype=torch.int32), state)
    ops.process_logits(
        logits, table, ints, Processors(*[ints] * 3, *[floats] * 3, *[ints] * 5), logits
    )
    ops.record(table, ints, *ops.kept_ids(logits, floats, cutoff, tokens, ints))
    ops.record(logits, ints, floats[:, None])
    ops.logprobs(logits, floats, ints[:, None], cutoff)
    ops.soft_cap(logits, 30.0)
    ops.entropy(logits, floats)
    ops.likeliest(logits, 8)


def launch_with_fp8_weights(card, dtype):
    from rollout.kernels.triton import backend

    ops = backend(card, fp8_weights=True)

    def empty(*shape, dtype=dtype):
        return torch.empty(shape, dtype=dtype)

    def weight(*shape, band=128):
        scales = empty(*shape[:-1], shape[-1] // 128, dtype=torch.float32)
        return Fp8Weight(empty(*shape, dtype=torch.float8_e4m3fn), scales, band)

    for rows, columns in ((1, 64), (32, 64), (64, 64), (64, 8192), (64, 24576), (999, 8192)):
        ops.gated_linear(empty(rows, 4096), weight(columns, 4096), None, False)
    ops.linear(empty(256, 4096), weight(24576, 4096), empty(24576))
    ops.quantise_weight(empty(256, 4096))
    ops.linear(empty(999, 4096), weight(8192, 4096, band=2), empty(8192))
    for tokens in (1, 20, 4096):
        routed = ops.route(empty(tokens, 8, dtype=torch.float32), 8, True, None)
        ops.moe(empty(tokens, 2048), *routed, weight(8, 1536, 2048), weight(8, 2048, 768))
    ops.sigmoid_gate(empty(2, 4096), empty(2, 4096))
    heads, spans = Heads(32, 8, 128), Spans(*np.array([[0, 0], [1, 2]]), np.zeros((1, 2, 1), "i"))
    workspace = empty(ops.workspace_words(heads, 16, 640, 1, 160), dtype=torch.int32)
    cache, queries = LayerCache(*empty(2, 2, 8, PAGE, 128)), empty(3, 32, 128)
    ops.plan_attention(spans, heads, workspace, 640)(queries, cache, None, queries.flatten(1))
    for width, each in itertools.product((576, 4096), (ops, backend(card))):
        each.add_rms_norm(empty(2, width), empty(2, width), empty(width), 1e-6)


def layouts_of_a_row_sum(kernel):
    code = kernel.asm["ttgir"]
    (names,) = re.findall(r"tt.reshape \S+ allow_reorder.*?(#\w+)> -> .*?(#\w+)>", code)
    return [re.search(f"{name} = (.*)", code)[1] for name in names]


def assert_it_waits_for_its_inputs(kernel):
    """It starts early, so it must wait before it touches memory that the one before may."""
    wait, code = "griddepcontrol.wait", kernel.asm["ptx"]
    start, is_specialised, _ = kernel.asm["ttgir"].partition("ttg.warp_specialize")
    if is_specialised:  # Such warps come first in the PTX, but start last.
        assert re.findall(rf"{wait}|tt\.load|tma_copy", start) == [wait]
        # A stage is released only once all of a warpgroup's warps have read it.
        order = re.findall(r"wait_group|bar\.sync|mbarrier\.arrive\.shared", code)
        assert {a for a, b in itertools.pairwise(order) if "arrive" in b} == {"bar.sync"}
        return
    touch = _NOT_EARLY.get(kernel.name, r"(?:ld|st)\.global|cp\.async")
    events = re.findall(rf"griddepcontrol\.\w+|\b(?:{touch})", code)
    if kernel.name == "_shrink" and events[0] == "griddepcontrol.launch_dependents":
        assert wait in events[-2:]  # It overlaps, but may not end first.
    elif kernel.name == "_recur":  # Early it replays its own slot. Only its tokens have outputs.
        outputs = kernel.asm["ttgir"].partition("st.global.b32")[0]
        assert outputs.count(wait) == 2  # One is for an empty run.
    else:
        assert events[0] == wait, kernel.name


@pytest.mark.parametrize(
    ("architecture", "processors", "shared_bytes"),
    [
        pytest.param(90, 132, 232_448, id="H100"),
        pytest.param(80, 108, 166_912, id="A100", marks=pytest.mark.slow),
        pytest.param(89, 58, 101_376, id="L4", marks=pytest.mark.slow),
    ],
)
def test_every_kernel_compiles_and_fits(compiled, architecture, processors, shared_bytes):
    from rollout.kernels.triton import launch, norm
    from rollout.kernels.triton.gemm.tiling import Card

    kernels = compiled(architecture)
    launch_everything(Card(processors, shared_bytes), torch.bfloat16, has_fp8=architecture > 80)
    if architecture > 80:
        launch_with_fp8_weights(Card(processors, shared_bytes), torch.bfloat16)
        # The trainer's norm makes no FP8 copy, and must add its squares in the same order.
        sums = [*map(layouts_of_a_row_sum, kernels[-4:])]
        assert sums[0::2] == sums[1::2]
    # Nor may it matter whether a row is some columns of a wider tensor, or was gathered from ranks.
    wide = torch.empty(2, 1344, dtype=torch.bfloat16)
    for x in (wide[:, :768], wide[:, :768].contiguous()):
        norm.add_rms_norm(x, None, wide[0, :768], 1e-6)
    assert layouts_of_a_row_sum(kernels[-1]) == layouts_of_a_row_sum(kernels[-2])
    sources = "".join(path.read_text() for path in Path(launch.__file__).parent.rglob("*.py"))
    names = set(re.findall(r"\blaunch\(\s*(_\w+)", sources))
    with_fp8 = {name for name in names if re.search(_FP8_ONLY, name)}
    unused = {90: set(), 89: _HOPPER_ONLY, 80: _HOPPER_ONLY | with_fp8}[architecture]
    assert names - {each.name for each in kernels} == unused
    for kernel in kernels:
        assert kernel.metadata.shared <= shared_bytes, kernel.name
        if kernel.metadata.launch_pdl:
            assert_it_waits_for_its_inputs(kernel)
        if "wgmma" in kernel.asm["ptx"]:
            assert not unset_operands(machine_code(kernel.asm["cubin"])), kernel.name
        assert not re.search(r"\b(atom|red)\.", kernel.asm["ptx"]), kernel.name
        if kernel.name.endswith("fp8_matmul"):  # One kind of instruction, whatever the tile.
            assert ("mma.sync" in kernel.asm["ptx"]) == (architecture < 90), kernel.name
            continue
        # With more than a pair to a thread, a dot adds its terms in another order.
        widths = {"1", "2"} if ".tf32" in kernel.asm["ptx"] else {"2"}  # A register holds one TF32.
        assert set(re.findall(r"kWidth = (\d+)", kernel.asm["ttgir"])) <= widths, kernel.name
    # The order of a sum follows the layout, so every launch of the recurrence needs the same one.
    recurrences = [each.asm["ttgir"] for each in kernels if each.name == "_recur"]
    layouts = {frozenset(re.findall(r"sizePerThread = \[\d, [^>]*", each)) for each in recurrences}
    assert len(recurrences) > 3
    assert [len(each) for each in layouts] == [1]


def test_an_operand_that_only_one_path_sets_is_found():
    def listing(*lines):
        return "\n".join(each if each.endswith(":") else f"/*0*/ {each} ;" for each in lines)

    setting, rest = "LDC.64 R2, c[0x0]", [".L_x_0:", "IADD3 R0, P0, R3, 0x40, RZ", "EXIT"]
    assert not unset_operands(listing(setting, "@P0 BRA `(.L_x_0)", *rest))
    assert len(unset_operands(listing("@P0 BRA `(.L_x_0)", setting, *rest))) == 1


@pytest.mark.timeout(1200)
def test_the_kernel_tests_pass_in_the_interpreter():
    """Triton chooses between compiler and interpreter at import, so this takes a new process."""
    files = [str(path) for path in HERE.glob("test_*.py") if path.name != Path(__file__).name]
    run = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-n", "auto", "-k", "interpreter", *files],
        env=os.environ | {"TRITON_INTERPRET": "1"},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout[-5000:]
