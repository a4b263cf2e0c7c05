"""A draft head's arithmetic in plain torch, for training. Its bits decide nothing."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from rollout.engine.models.layers import (
    Attention,
    ClampedExperts,
    Experts,
    LatentAttention,
    Linear,
    MoE,
    RecurrentLayer,
    RMSNorm,
)
from rollout.engine.scheduling.drafts import HEAD_DEPTH
from rollout.kernels.layout import Routed
from rollout.train.experts import activated, routing_formula
from rollout.weights.spec import WeightSpec
from rollout.weights.store import WeightStore

# cuDNN builds a plan for each new shape, and nearly every sequence has one.
_WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class UnrolledContext:
    """Drafts from every anchor of some packed sequences at once, as the engine would make them.

    The first pass has every token. Each later one has a draft for each anchor, which attends to the
    first pass's tokens up to its anchor, and to that anchor's own drafts.
    """

    _angles: Tensor  # By position.

    def __init__(
        self,
        store: WeightStore,
        lengths: list[int],
        anchors: Sequence[list[int]],  # Of each sequence, as positions.
        like: Tensor,
    ) -> None:
        self._store, self._dtype, self._lengths = store, like.dtype, lengths
        self._counts, self._depth = [len(each) for each in anchors], 0
        sizes = torch.tensor(lengths)
        owner = torch.arange(len(lengths)).repeat_interleave(torch.tensor(self._counts))
        by_anchor = (
            torch.tensor([at for each in anchors for at in each], dtype=torch.int64),
            (sizes.cumsum(0) - sizes)[owner],
            sizes[owner],
        )
        self._anchors, self._firsts, self._ends = (each.to(like.device) for each in by_anchor)
        self._positions = torch.cat([torch.arange(n) for n in lengths]).to(like.device)
        self._passes: list[tuple[Tensor, ...]] = []  # Each one's keys and values, by sequence.

    @property
    def at(self) -> Tensor:
        """The packed token that each anchor's latest draft stands for."""
        return self._firsts + torch.minimum(self._anchors + self._depth, self._ends - 1)

    @property
    def has_next(self) -> Tensor:
        return self._anchors + self._depth + 1 < self._ends

    def go_deeper(self) -> Tensor:
        self._depth += 1
        self._positions = self._anchors + self._depth
        return self.at

    def attend(self, qkv: Tensor, layer: Attention) -> Tensor:
        if not self._passes:
            self._angles = layer.rope.table(max(self._lengths) + HEAD_DEPTH).to(qkv.device)
        heads = layer.heads
        query, key, value = qkv.unflatten(1, (-1, heads.dim)).split(
            [heads.query, heads.kv, heads.kv], 1
        )
        if layer.qk_norms:
            query, key = map(self._normed, (query, key), layer.qk_norms)
        angles = self._angles[self._positions, None]
        sizes = self._counts if self._depth else self._lengths
        self._passes.append(torch.stack((_rotated(key, angles), value)).split(sizes, 1))
        queries, anchors = _rotated(query, angles).split(sizes), self._anchors.split(self._counts)
        with sdpa_kernel(_WITHOUT_CUDNN):
            return torch.cat([*map(self._attend_one, queries, anchors, *self._passes)])

    def _attend_one(self, query: Tensor, anchors: Tensor, *passes: Tensor) -> Tensor:
        key, value = torch.cat(passes, 1).repeat_interleave(query.shape[1] // passes[0].shape[2], 2)
        mask = None
        if self._depth:
            earlier = torch.arange(passes[0].shape[1], device=query.device) <= anchors[:, None]
            mask = torch.cat((earlier, *[anchors == anchors[:, None]] * self._depth), 1)
        query, key, value = (each.transpose(0, 1)[None] for each in (query, key, value))
        attended = F.scaled_dot_product_attention(query, key, value, mask, is_causal=mask is None)
        return attended[0].transpose(0, 1)

    def linear(self, x: Tensor, layer: Linear) -> Tensor:
        return F.linear(
            x, self._weight(layer.weight), self._weight(layer.bias) if layer.bias else None
        )

    def gated_linear(self, x: Tensor, layer: Linear, gelu: bool) -> Tensor:
        assert layer.bias is None
        gate, up = (
            F.linear(x, each) for each in self._weight(layer.weight).unflatten(0, (-1, 2)).unbind(1)
        )
        return (F.gelu(gate, approximate="tanh") if gelu else F.silu(gate)) * up

    def squared_relu(self, x: Tensor) -> Tensor:
        return activated(x, "relu2")

    def sigmoid_gate(self, x: Tensor, gates: Tensor, added: Tensor | None = None) -> Tensor:
        return (x * gates.sigmoid() + (0 if added is None else added)).to(x.dtype)

    def all_gather(self, x: Tensor) -> Tensor:
        return x

    own_columns = all_gather

    def weight(self, spec: WeightSpec, like: Tensor) -> Tensor:
        return self._weight(spec)

    def logits(self, x: Tensor, spec: WeightSpec, bias: WeightSpec | None = None) -> Tensor:
        return F.linear(x, self._weight(spec), self._weight(bias) if bias else None).float()

    def route(self, logits: Tensor, layer: MoE) -> Routed:
        experts = logits.topk(layer.top_k).indices
        return Routed(experts, routing_formula(experts, layer.normalise, None, logits))

    def moe(self, x: Tensor, routed: Routed, layer: Experts) -> Tensor:
        (experts, shares), out = routed, torch.zeros_like(x)
        weights = self._weight(layer.up).unbind(), self._weight(layer.down).unbind()
        for expert, (gate_up, down) in enumerate(zip(*weights, strict=True)):
            token, nth = (experts == expert).nonzero().T
            inner = activated(F.linear(x[token], gate_up), layer.activation)
            added = F.linear(inner, down) * shares[token, nth, None]
            out = out.index_add(0, token, added.to(x.dtype))
        return out

    def add_rms_norm(
        self, x: Tensor, residual: Tensor | None, layer: RMSNorm
    ) -> tuple[Tensor, Tensor]:
        total = x if residual is None else x + residual
        return self._normed(total, layer), total

    def clamped_moe(self, x: Tensor, routed: Routed, layer: ClampedExperts) -> Tensor:
        raise TypeError("a draft head has no clamped experts")

    def attend_latent(self, queries: Tensor, compressed: Tensor, layer: LatentAttention) -> Tensor:
        raise TypeError("a draft head has no latent attention")

    def recur(self, projected: Tensor, layer: RecurrentLayer) -> Tensor:
        raise TypeError("a draft head has no recurrent layer")

    def _normed(self, x: Tensor, layer: RMSNorm) -> Tensor:
        gain = self._store[layer.weight] + layer.offset
        return F.rms_norm(x.float(), gain.shape, gain.float(), layer.eps).to(x.dtype)

    def _weight(self, spec: WeightSpec) -> Tensor:
        return self._store[spec].to(self._dtype)


def _rotated(x: Tensor, angles: Tensor) -> Tensor:
    cos, sin = angles.chunk(2, -1)
    low, high, rest = x.float().tensor_split((cos.shape[-1], 2 * cos.shape[-1]), -1)
    return torch.cat((low * cos - high * sin, high * cos + low * sin, rest), -1).to(x.dtype)
