"""Routing and the grouped matmul."""

import pytest
import torch
import torch.nn.functional as F

from rollout.kernels.layout import ClampedWeights, SigmoidRouting


def by_experts(x, experts, stack):
    """[tokens, top k or 1, inputs] times each token's own matrices, which are never gathered: at
    real widths they would fill a GPU."""
    x = x.double().expand(*experts.shape, -1)
    out = x.new_empty(*experts.shape, stack.shape[1])
    for expert in experts.unique():
        out[experts == expert] = x[experts == expert] @ stack[expert].double().T
    return out


def exact_moe(x, experts, weights, gate_up, down, activation="swiglu"):
    both = by_experts(x[:, None], experts, gate_up)
    gates, ups = both.chunk(2, -1)
    inner = (F.gelu(gates, approximate="tanh") if activation == "geglu" else F.silu(gates)) * ups
    inner = both.relu().square() if activation == "relu2" else inner
    return torch.einsum("tkh,tk->th", by_experts(inner, experts, down), weights.double())


def moe_inputs(target, tokens, num_experts, top_k, hidden, inner):
    """Expert 0 gets most tokens, and the last expert none."""
    logits = target.randn(tokens, num_experts, dtype=torch.float32)
    logits[:, 0] += 2
    logits[:, -1] = -50
    gate_up = target.randn(num_experts, 2 * inner, hidden, seed=1, scale=hidden**-0.5)
    down = target.randn(num_experts, hidden, inner, seed=2, scale=inner**-0.5)
    return (
        target.randn(tokens, hidden, seed=3),
        *target.ops.route(logits, top_k, True, None),
        gate_up,
        down,
    )


@pytest.mark.parametrize(("num_experts", "top_k"), [(7, 3), (128, 8), (2, 2), (5, 1)])
@pytest.mark.parametrize("normalise", [False, True])
def test_routing_takes_the_largest_logits_and_the_lowest_index(
    logits_target, num_experts, top_k, normalise
):
    route, logits = logits_target.ops.route, logits_target.randn(6, num_experts, scale=2)
    logits[1], logits[2], logits[5, 1] = logits[1].round(), 0, torch.nan
    experts, weights = route(logits, top_k, normalise, None)
    ranked = (logits + 0.0).sort(descending=True, stable=True).indices[:, :top_k]
    assert experts[:5].tolist() == ranked[:5].tolist()
    assert len(set(experts[5].tolist()) & set(range(num_experts))) == top_k
    exact = logits.double().softmax(1).gather(1, ranked)
    exact = exact / exact.sum(1, keepdim=True) if normalise else exact
    logits_target.assert_close(weights[:5], exact[:5])
    assert torch.equal(route(logits[3:4].clone(), top_k, normalise, None)[1], weights[3:4])
    assert torch.equal(route(logits, top_k, normalise, experts)[1][:5], weights[:5])
    assert torch.equal(route(logits, top_k, normalise, experts.flip(1))[0], experts.flip(1))


@pytest.mark.parametrize(
    ("num_experts", "groups", "top_groups", "top_k", "normalise"),
    [(256, 8, 4, 8, True), (15, 3, 2, 7, False), (64, 1, 1, 6, True)],
)
def test_sigmoid_routing_chooses_by_bias_and_group(
    logits_target, num_experts, groups, top_groups, top_k, normalise
):
    logits, bias = logits_target.randn(6, num_experts), logits_target.randn(num_experts, seed=1)
    logits[1], logits[2], logits[5, 1] = logits[1] - 30, 0, torch.nan

    def route(logits, given=None, bias=bias - 3):
        routing = SigmoidRouting(bias, groups, top_groups, 2.5)
        return logits_target.ops.route(logits, top_k, normalise, given, routing)

    scores = logits.double().sigmoid()
    by_group = (scores + bias).view(6, groups, -1)
    dropped = by_group.topk(2).values.sum(2).argsort(descending=True)[:, top_groups:]
    by_group[torch.arange(6)[:, None], dropped] = -torch.inf
    ranked, (experts, weights) = by_group.flatten(1).topk(top_k).indices, route(logits)
    assert experts[:5].tolist() == ranked[:5].tolist()
    assert len(set(experts[5].tolist()) & set(range(num_experts))) == top_k
    exact = scores.gather(1, ranked)
    exact = 2.5 * exact / exact.sum(1, keepdim=True) if normalise else 2.5 * exact
    logits_target.assert_close(weights[:5], exact[:5])
    assert torch.equal(route(logits[3:4].clone())[1], weights[3:4])
    assert torch.equal(route(logits, experts)[1][:5], weights[:5])
    assert route(logits[2:3], bias=bias * 0)[0].tolist() == [list(range(top_k))]


@pytest.mark.parametrize(
    "shape",
    [(1, 5, 2, 72, 40), (40, 5, 2, 72, 136), (130, 4, 2, 40, 24), (700, 4, 3, 16, 8)],
    ids=str,
)
def test_moe_matches_float64(target, shape):
    x, experts, weights, gate_up, down = moe_inputs(target, *shape)
    exact = exact_moe(x, experts, weights, gate_up, down)
    gate_up[-1], down[-1] = torch.nan, torch.nan  # A tile may read past its own expert's weights.
    target.assert_close(target.ops.moe(x, experts, weights, gate_up, down), exact)


@pytest.mark.parametrize("tokens", [1, 40, 130])
def test_clamped_experts_match_float64_in_any_batch(target, tokens):
    hidden, inner = (2880, 2880) if target.device == "cuda" else (72, 40)
    x, experts, weights, gate_up, down = moe_inputs(target, tokens, 5, 2, hidden, inner)
    biases = target.randn(5, 2 * inner, seed=4), target.randn(5, hidden, seed=5)
    own = [each.double()[experts.long()] for each in biases]
    both = by_experts(x[:, None], experts, gate_up) + own[0]
    gates, ups = both[..., 0::2].clamp(max=1.5), both[..., 1::2].clamp(-1.5, 1.5)
    outputs = by_experts(gates * (1.7 * gates).sigmoid() * (ups + 1), experts, down)
    exact = torch.einsum("tkh,tk->th", outputs + own[1], weights.double())

    gate_up[-1], down[-1] = torch.nan, torch.nan
    clamped = ClampedWeights(
        gate_up.mT.contiguous(), biases[0], down.mT.contiguous(), biases[1], 1.7, 1.5
    )
    whole = target.ops.clamped_moe(x, experts, weights, clamped)
    target.assert_close(whole, exact)
    for rows in () if target.small else (1, 33, 100):
        some = [each[-rows:].clone() for each in (x, experts, weights)]
        assert torch.equal(target.ops.clamped_moe(*some, clamped), whole[-rows:])


@pytest.mark.parametrize("activation", ["geglu", "relu2"])
def test_other_activations_match_float64(target, activation):
    x, experts, weights, up, down = moe_inputs(target, 9, 4, 2, 72, 40)
    up = up[:, :40].contiguous() if activation == "relu2" else up
    exact = exact_moe(x, experts, weights, up, down, activation)
    target.assert_close(target.ops.moe(x, experts, weights, up, down, None, activation), exact)
    target.assert_close(target.ops.squared_relu(x), x.double().relu().square())


def test_a_token_does_not_depend_on_the_batch(target):
    """The halves of each sum cancel, which leaves its rounding error for 16 bits to show."""
    if target.small:
        pytest.skip("NumPy's products depend on their shape")
    hidden, inner = (2048, 768) if target.device == "cuda" else (256, 64)
    x, experts, weights, gate_up, down = moe_inputs(target, 1025, 16, 4, hidden, inner)
    gate_up[:, inner:, hidden // 2 :] = gate_up[:, inner:, : hidden // 2]
    x[::2, hidden // 2 :] = -x[::2, : hidden // 2]
    whole = target.ops.moe(x, experts, weights, gate_up, down)
    tails = (slice(-tokens, None) for tokens in (1, 2, 17, 48, 49, 96, 97, 384, 385, 1024))
    for rows in (slice(1, 2), *tails):  # Alone: one that does not cancel, and then one that does.
        some = [each[rows].clone() for each in (x, experts, weights)]
        assert torch.equal(target.ops.moe(*some, gate_up, down), whole[rows]), rows
