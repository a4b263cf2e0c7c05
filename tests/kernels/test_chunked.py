"""The chunked forms over a prefix tree, and their gradients, against token by token in float64."""

import pytest
import torch
import torch.nn.functional as F

from rollout.kernels.recurrent import DeltaHeads
from tests.kernels.test_tree_attention import tree_of
from tests.trees import random_tree

FORKS = [[1] * 140, [1] * 66 + [2] * 3, [1] * 66 + [3], [1] * 67 + [4] * 64, [1, 5, 5], [6]]


def tree_for(target):
    return tree_of(FORKS if target.small else FORKS + random_tree(0, count=6, longest=300))


def assert_alike(target, ours, exact, operands, roundings):
    def results(function, inputs):
        out = function(*(each.requires_grad_() for each in inputs))
        of_out = target.randn(*out.shape, seed=9).to(out)
        return out, *torch.autograd.grad(out, inputs, of_out)

    expected = results(exact, [each.double().cpu() for each in operands])
    found = results(ours, operands)
    errors = [
        ((a.cpu() - b).norm() / b.norm()).item() for a, b in zip(found, expected, strict=True)
    ]
    print("relative errors of the output and of each gradient:", errors)
    assert max(errors) < max(roundings * torch.finfo(target.dtype).eps, 2e-5), errors
    assert all(map(torch.equal, found, results(ours, operands)))


@pytest.mark.parametrize("taps", [1, 4])
def test_the_convolution(target, taps):
    tree = tree_for(target)

    def exact(inputs, conv):
        out = torch.zeros_like(inputs)
        for path in tree.paths:
            padded = F.pad(inputs[path].T, (taps - 1, 0))
            out[path] = F.conv1d(padded, conv[:, None], groups=len(conv)).T
        return out

    ours = target.ops.plan_chunks(tree, torch.device(target.device)).convolve
    operands = [target.randn(len(tree), 160)[:, 8:144], target.randn(136, taps, seed=1)]
    assert_alike(target, ours, exact, operands, roundings=1)


@pytest.mark.parametrize(
    "heads",
    [
        DeltaHeads(1, 2, 128, 32, 4),
        pytest.param(DeltaHeads(2, 2, 128, 128, 4), marks=pytest.mark.gpu),
        pytest.param(DeltaHeads(2, 4, 64, 64, 4), marks=pytest.mark.gpu),
        pytest.param(DeltaHeads(1, 3, 32, 128, 4), marks=pytest.mark.gpu),
        pytest.param(DeltaHeads(2, 2, 32, 32, 4), marks=pytest.mark.gpu),
    ],
)
def test_the_delta_rule(target, heads):
    """Keys are much alike, as a repeated token's are, and heads remember for long or briefly."""
    tree = tree_for(target)

    def exact(queries, keys, values, log_decays, betas):
        queries, keys = (each.repeat_interleave(heads.group, 1) for each in (queries, keys))
        states, out = {-1: keys.new_zeros(heads.value, heads.key_dim, heads.value_dim)}, []
        by_row = (x[:, :, None].unbind() for x in (queries, keys, values, log_decays, betas))
        for row, (query, key, value, log_decay, beta) in enumerate(zip(*by_row, strict=True)):
            kept = states[tree.parents[row]] * log_decay.exp()[..., None]
            states[row] = kept + key.mT * (beta[..., None] * (value - key @ kept))
            out.append((query @ states[row])[:, 0])
        return torch.stack(out)

    def unit(seed):
        return F.normalize(target.randn(len(tree), heads.key, heads.key_dim, seed=seed) + 1, dim=2)

    rates, betas = target.randn(2, len(tree), heads.value, seed=2, dtype=torch.float32)
    log_decays = -F.softplus(rates + target.tensor(torch.linspace(-7, -1, heads.value)))
    values = target.randn(len(tree), heads.value, heads.value_dim, seed=3)
    ours = target.ops.plan_chunks(tree, torch.device(target.device)).delta_rule
    operands = [unit(0), unit(1), values, log_decays, betas.sigmoid()]
    assert_alike(target, ours, exact, operands, roundings=3)
