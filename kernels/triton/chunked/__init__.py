"""The chunked form of the recurrent layers, which the trainer's backward pass differentiates."""

import torch
from torch import Tensor

from rollout.kernels.chunked import ChunkedTree
from rollout.kernels.tree import PrefixTree
from rollout.kernels.triton.chunked.convolution import Convolution, Taps
from rollout.kernels.triton.chunked.delta_rule import Chunks, DeltaRule
from rollout.kernels.triton.gemm.tiling import Card


class TritonChunkedTree(ChunkedTree):
    """Its results keep their inputs' dtype."""

    def __init__(self, tree: PrefixTree, device: torch.device, card: Card) -> None:
        super().__init__(tree, device)
        self._tree, self._chunks = tree, Chunks.of(tree.segments, device, card)
        self._taps: dict[int, Taps] = {}

    def convolve(self, inputs: Tensor, conv: Tensor) -> Tensor:
        if (count := conv.shape[1]) not in self._taps:
            self._taps[count] = Taps.of(self._tree.parents, count, inputs.device)
        out: Tensor = Convolution.apply(self._taps[count], inputs, conv.contiguous())
        return out

    def delta_rule(
        self, queries: Tensor, keys: Tensor, values: Tensor, log_decays: Tensor, betas: Tensor
    ) -> Tensor:
        operands = queries, keys, values, log_decays, betas
        if values.itemsize == 4:  # Tensor cores would round it.
            return super().delta_rule(*operands)
        out: Tensor = DeltaRule.apply(self._chunks, *(each.contiguous() for each in operands))
        return out
