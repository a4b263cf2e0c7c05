"""Which rows of each weight a rank holds.

Every projection is cut by its outputs, and attention by its heads. So no sum is ever split, and
each number is computed as one device would. The embedding, the head, routers and norms stay whole.
"""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rollout.engine.models.layers import Decoder, Linear, MoE, replaced
from rollout.errors import ModelError
from rollout.kernels.layout import Heads
from rollout.kernels.registry import backend_for

_Cut = tuple[tuple[int, int], ...]
"""A weight's parts from the top down, each as (height, the number of pieces that it is cut in)."""


class Shards:
    def __init__(self, model: Decoder, size: int) -> None:
        """`model` is whole, on the meta device. With fewer KV heads than ranks, ranks share one."""
        self._model, self._size, heads = model, size, model.heads
        _check_divisible(model, size)
        self._heads = Heads(heads.query // size, max(heads.kv // size, 1), heads.dim)
        self._cuts: dict[int, tuple[Tensor, _Cut]] = {}
        self._rows: dict[tuple[_Cut, int], NDArray[np.int64]] = {}
        kv = heads.kv * heads.dim, min(heads.kv, size)
        for linear in model.linears:
            self._cut_linear(linear, ((len(linear.weight), size),))
        for block in model.blocks:
            self._cut_linear(block.attention.qkv, ((heads.query * heads.dim, size), kv, kv))
        for mixture in model.moe_layers:
            self._cut_experts(mixture)

    def rows(self, whole: Tensor, rank: int) -> NDArray[np.int64] | None:
        """In ascending order, those of a stack of matrices counted through. None if it is whole."""
        if id(whole) not in self._cuts:
            return None
        if (key := (self._cuts[id(whole)][1], rank)) not in self._rows:
            top, runs = 0, []
            for height, pieces in key[0]:
                first = top + rank * pieces // self._size * (height // pieces)
                runs.append(np.arange(first, first + height // pieces))
                top += height
            self._rows[key] = np.concatenate(runs)
        return self._rows[key]

    def declare(self, take: Callable[..., Tensor]) -> tuple[Decoder, dict[int, Tensor]]:
        """One rank's model, and its tensor for the id of each whole one."""
        tensors: dict[int, Tensor] = {}

        def own(whole: Tensor) -> Tensor:
            if whole.is_meta and id(whole) not in tensors:  # The rest are no weights.
                tensors[id(whole)] = take(self._shape(whole), whole.dtype)
            return tensors.get(id(whole), whole)

        return replaced(replaced(self._model, Tensor, own), Heads, lambda _: self._heads), tensors

    def check_cpu_products(self, rank: int) -> None:
        """A BLAS library picks its kernel by shape, so a piece could be summed in another order."""
        multiply, generator = backend_for(torch.device("cpu")).logits, torch.Generator()
        weights = {each.shape: each for each, _ in self._cuts.values() if each.ndim > 1}
        for whole in weights.values():
            (height, depth), rows = whole.shape[-2:], self.rows(whole, rank)
            assert rows is not None
            both = torch.randn(1 + height, depth, generator=generator, dtype=torch.float32)
            x, weight, rows = both[:1], both[1:], rows[rows < height]
            if not torch.equal(multiply(x, weight)[:, rows], multiply(x, weight[rows])):
                raise ModelError(
                    f"with tensor_parallel={self._size} this CPU would change the bits of products "
                    f"with a weight of {[height, depth]}; use another size"
                )

    def _cut_linear(self, linear: Linear, cut: _Cut) -> None:
        for tensor in (linear.weight, linear.bias):
            if tensor is not None:
                self._cuts[id(tensor)] = tensor, cut

    def _cut_experts(self, mixture: MoE) -> None:
        every, hidden, inner = mixture.down.shape
        self._cuts[id(mixture.gate_up)] = mixture.gate_up, ((inner, self._size),) * 2 * every
        self._cuts[id(mixture.down)] = mixture.down, ((hidden, self._size),) * every

    def _shape(self, whole: Tensor) -> tuple[int, ...]:
        if (rows := self.rows(whole, 0)) is None:
            return whole.shape
        if whole.ndim == 3:
            return len(whole), len(rows) // len(whole), whole.shape[2]
        return len(rows), *whole.shape[1:]


def _check_divisible(model: Decoder, size: int) -> None:
    heads, problems = model.heads, []
    if heads.query % size:
        problems.append(f"the {heads.query} attention heads")
    if heads.kv % size and size % heads.kv:
        problems.append(f"the {heads.kv} KV heads")
    widths = {("hidden_size", model.head.shape[1])}
    widths |= {("intermediate_size", each.mlp.inner) for each in model.blocks}
    problems += [f"{name}={n} in multiples of 8" for name, n in sorted(widths) if n % (8 * size)]
    if problems:
        raise ModelError(f"tensor_parallel={size} cannot share out {' or '.join(problems)}")
