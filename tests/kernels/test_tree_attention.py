"""Attention over a prefix tree: each sequence's own bits forward, and float64's gradients."""

import numpy as np
import pytest
import torch

from rollout.kernels.layout import PAGE, HeadNorm, Heads, Spans
from rollout.kernels.tree import PrefixTree
from tests.kernels.test_attention import softmax_with_sinks
from tests.trees import random_tree

SHAPES = [
    (Heads(2, 1, 24), None, False),
    (Heads(2, 2, 16), 40, True),
    pytest.param(Heads(16, 8, 128), None, False, marks=pytest.mark.gpu),
    pytest.param(Heads(9, 3, 64), 100, False, marks=pytest.mark.gpu),
    pytest.param(Heads(4, 1, 256), None, True, marks=pytest.mark.gpu),
]


def tree_of(sequences):
    return PrefixTree.shared([np.array(each)[:, None] for each in sequences])


@pytest.mark.parametrize("seed", range(5))
def test_a_tree_has_one_row_for_each_distinct_prefix(seed):
    sequences = random_tree(seed, count=12, longest=30, vocab=3)
    tree, rows = tree_of(sequences), {}
    for tokens, path in zip(sequences, tree.paths, strict=True):
        for position, row in enumerate(path):
            assert rows.setdefault(tuple(tokens[: position + 1]), row) == row
    assert sorted(rows.values()) == list(range(len(tree)))
    ends, near = tree.ends(None), tree.ends(4)
    for prefix, row in rows.items():
        below = {at: len(p) - len(prefix) for p, at in rows.items() if p[: len(prefix)] == prefix}
        assert sorted(below) == list(range(row, ends[row]))
        assert near[row] == 1 + max(at for at, distance in below.items() if distance < 4)
        assert (tree.positions[row], tree.parents[row]) == (
            len(prefix) - 1,
            rows.get(prefix[:-1], -1),
        )


def exact(tree, heads, window, queries, keys, values, sinks=None):
    keys, values = (each.repeat_interleave(heads.group, 1) for each in (keys, values))
    visible = np.zeros((len(tree), len(tree)), bool)
    for path in tree.paths:
        for position, row in enumerate(path):
            visible[row, path[: position + 1][-(window or len(path)) :]] = True
    scores = torch.einsum("qhd,khd->hqk", queries, keys) * heads.dim**-0.5
    scores = scores.masked_fill(torch.as_tensor(~visible, device=keys.device), -torch.inf)
    return torch.einsum("hqk,khd->qhd", softmax_with_sinks(scores, sinks), values)


@pytest.mark.parametrize(("heads", "window", "fp8"), SHAPES)
@pytest.mark.usefixtures("exact_interpreter")
def test_forward_and_backward(target, heads, window, fp8):
    ops, trunk = target.ops, list(range(70))
    sequences = [[*trunk, *[1] * 70], [*trunk, 2], [*trunk[:5], 0, 0], [9]]
    tree = tree_of(sequences if target.small else sequences + random_tree(0, 9, 600))
    queries, of_out = target.randn(2, len(tree), heads.query, heads.dim)
    kv = target.randn(2, len(tree), heads.kv, heads.dim, seed=1)
    kv = kv.to(torch.float8_e4m3fn).to(kv.dtype) if fp8 else kv
    sinks = target.randn(heads.query, seed=2, scale=2) if window else None

    def cache_of(rows, slots, unwritten=torch.nan):
        cache = target.cache(slots.max() // PAGE + 1, heads.kv, heads.dim, fp8)
        is_scaled = cache.keys.dtype == torch.float8_e4m3fn
        for at, pool in enumerate((target.keys_of(cache), cache.values)):
            whole, scale = torch.full(pool.shape, unwritten, device=pool.device), 2.0**-at
            whole[slots // PAGE, :, slots % PAGE] = kv[at, rows].float()
            pool.copy_(whole / scale if is_scaled else whole)
            if fp8:
                cache.scales[:, :, at] = scale
        return cache

    paging, every = tree.paging, np.arange(len(tree))
    slots = np.append(paging.slot_mapping, paging.copied_slots)
    attend = ops.plan_tree_attention(tree, heads, queries.device)
    out = torch.full_like(queries, torch.nan, dtype=torch.float32)
    lse = attend(queries, cache_of(np.append(every, paging.copied_rows), slots), window, out, sinks)

    for path in tree.paths[: 2 if target.small else None]:
        cache, length = cache_of(path, np.arange(len(path))), np.array([len(path)])
        spans = Spans(0 * length, length, np.arange(len(cache.keys), dtype=np.int32)[None, None])
        words = ops.workspace_words(heads, 1, len(path), 1, len(cache.keys))
        alone, workspace = out[path].fill_(torch.nan), target.tensor(np.zeros(words), torch.int32)
        paged = ops.plan_attention(spans, heads, workspace, len(path))
        paged(queries[path], cache, window, alone, sinks=sinks)
        assert torch.equal(alone, out[path])

    cache = cache_of(every, every, unwritten=0.0)
    found = attend.gradients(queries, cache, window, out.to(queries.dtype), lse, of_out, sinks)
    inputs = [each.double().requires_grad_() for each in (queries, *kv, sinks) if each is not None]
    wanted = torch.autograd.grad(exact(tree, heads, window, *inputs), inputs, of_out.double())
    for ours, theirs in zip(found, wanted, strict=True):
        target.assert_close(ours.to(queries.dtype), theirs)


@pytest.mark.parametrize(("rotated", "has_norm"), [(24, False), (8, True)])
def test_the_gradient_of_the_norm_and_the_rotation(target, rotated, has_norm):
    counts, dim, positions = (3, 2, 2), 24, target.tensor([4, 0, 1], torch.int32)
    qkv = target.randn(3, (sum(counts) + 1) * dim)[:, :-dim]  # As under an output gate.
    turns = target.randn(5, rotated // 2, seed=1, dtype=torch.float32)
    gains = target.randn(2, dim, seed=2, scale=0.2)
    gradients = [target.randn(3, count, dim, seed=3 + at) for at, count in enumerate(counts)]
    norm = HeadNorm(*gains, 1e-6, 1.0) if has_norm else None
    cos_sin = torch.cat((turns.cos(), turns.sin()), 1)
    found = target.ops.rotate_gradient(qkv, cos_sin, positions, norm, gradients)

    inputs = [each.double().requires_grad_() for each in (qkv, *gains)[: 1 + 2 * has_norm]]
    results = list(inputs[0].unflatten(1, (-1, dim)).split(counts, 1))
    cos, sin = cos_sin[positions, None].double().chunk(2, -1)
    for at, x in enumerate(results[:2]):
        x = torch.nn.functional.rms_norm(x, [dim], inputs[1 + at] + 1, 1e-6) if has_norm else x
        low, high, rest = x.tensor_split((rotated // 2, rotated), -1)
        results[at] = torch.cat((low * cos - high * sin, high * cos + low * sin, rest), -1)
    wanted = torch.autograd.grad(results, inputs, [each.double() for each in gradients])
    for ours, theirs in zip(found, wanted, strict=True):
        target.assert_close(ours, theirs)
