"""What an aligned model computes with, on whichever device it finds itself."""

import torch
from torch import Tensor

from rollout.engine.execution.backends import check_for_gpu
from rollout.engine.models.layers import Decoder
from rollout.engine.options import check_vocab_limit, resolve_device, resolve_dtype
from rollout.errors import RequestError
from rollout.kernels.backend import Backend
from rollout.kernels.registry import backend_for
from rollout.kernels.tree import PrefixTree
from rollout.train.attention import TreeAttention


class Arithmetic:
    def __init__(
        self, model: Decoder, dtype: object, vocab_limit: object, *, fp8: bool, merges: bool
    ) -> None:
        self.model, self._dtype = model, dtype
        self.merges, self._fp8 = merges, fp8
        self.vocab_limit = check_vocab_limit(vocab_limit, model.vocab_size)
        self._backends: dict[torch.device, Backend] = {}
        self._tables: dict[torch.device, Tensor] = {}

    def dtype(self, device: torch.device) -> torch.dtype:
        return resolve_dtype(self._dtype, device)

    def backend(self, device: torch.device) -> Backend:
        if device not in self._backends:
            if resolve_device(device).type == "cuda":
                check_for_gpu(self.model, device, fp8=self._fp8)
            self._backends[device] = backend_for(device)
        return self._backends[device]

    def attention(self, tree: PrefixTree, device: torch.device) -> TreeAttention:
        longest, limit = int(tree.positions.max()) + 1, self.model.max_positions
        if longest > limit:
            raise RequestError(
                f"a sequence has {longest} tokens, over the model's limit of {limit}"
            )
        if device not in self._tables or self._tables[device].shape[1] < longest:
            with torch.inference_mode(False):  # It is kept, and a later call may need gradients.
                self._tables[device] = self.model.rope_tables(2 ** longest.bit_length()).to(device)
        return TreeAttention(
            tree, self.model, self._tables[device], self.backend(device), fp8=self._fp8
        )
