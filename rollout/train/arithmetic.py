"""What an aligned model computes with, on whichever device it finds itself."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rollout.engine.execution.backends import check_kv_dtype, check_model
from rollout.engine.fingerprint import Numerics, differences, fingerprint
from rollout.engine.models.layers import Decoder
from rollout.engine.models.layers.rope import RoPE
from rollout.engine.options import check_vocab_limit, has_fp8_kv, resolve_device, resolve_dtype
from rollout.errors import ModelError, RequestError
from rollout.kernels.backend import Backend
from rollout.kernels.cuda.copies import upload
from rollout.kernels.registry import backend_for
from rollout.kernels.tree import PrefixTree
from rollout.train.attention import TreeAttention
from rollout.train.forward_context import TrainingContext
from rollout.train.latent_attention import TreeLatentAttention
from rollout.train.recurrence import TreeRecurrence


class Arithmetic:
    def __init__(
        self,
        model: Decoder,
        *,
        dtype: object,
        kv_dtype: object,
        vocab_limit: object,
        merges: bool,
        like: str | None = None,  # A fingerprint that it must have.
    ) -> None:
        self.model, self._dtype, self._like = model, dtype, like
        self.merges, self._fp8_kv = merges, has_fp8_kv(kv_dtype)
        check_kv_dtype(model, fp8_kv=self._fp8_kv)
        self.vocab_limit = check_vocab_limit(vocab_limit, model.vocab_size)
        self._backends: dict[torch.device, Backend] = {}
        self._tables: dict[torch.device, dict[RoPE, Tensor]] = {}

    def dtype(self, device: torch.device) -> torch.dtype:
        return resolve_dtype(self._dtype, device)

    def fingerprint(self, device: torch.device) -> str:
        settings = self.dtype(device), self.model.fp8_weights, self._fp8_kv, self.vocab_limit
        return fingerprint(Numerics(device, *settings))

    def backend(self, device: torch.device) -> Backend:
        if device not in self._backends:
            check_model(self.model, resolve_device(device), self.dtype(device), fp8_kv=self._fp8_kv)
            if self._like and (causes := differences(self.fingerprint(device), self._like)):
                raise ModelError(f"the model cannot be like its engine: {'; '.join(causes)}")
            self._backends[device] = backend_for(device)
        return self._backends[device]

    def context(
        self, tree: PrefixTree, device: torch.device, experts: NDArray[np.int32] | None = None
    ) -> Callable[..., TrainingContext]:
        """Plans one pass, with any routing [MoE layers, rows, top_k] to replay. The result takes a
        layer's weights. FSDP would cast the tensors in a dataclass, but not in a `partial`."""
        model, backend, routing = self.model, self.backend(device), None
        if experts is not None:
            routing = dict(zip(model.moe_layers, upload(experts, device), strict=True))
        tables = self._rope_tables(int(tree.positions.max()) + 1, device)
        attention = {
            heads: TreeLatentAttention(tree, model, tables, backend)
            if heads.latent
            else TreeAttention(tree, heads, tables, backend, fp8_kv=self._fp8_kv)
            for heads in model.head_shapes
        }
        return partial(
            TrainingContext,
            backend,
            attention=attention,
            recurrence=TreeRecurrence(tree, backend, device) if model.recurrent_layers else None,
            experts=routing,
        )

    def _rope_tables(self, longest: int, device: torch.device) -> dict[RoPE, Tensor]:
        if longest > (limit := self.model.max_positions):
            raise RequestError(
                f"a sequence has {longest} tokens, over the model's limit of {limit}"
            )
        if device not in self._tables or len(self._tables[device][self.model.ropes[0]]) < longest:
            with torch.inference_mode(False):  # It is kept, and a later call may need gradients.
                tables = self.model.rope_tables(2 ** longest.bit_length())
                self._tables[device] = {rope: each.to(device) for rope, each in tables.items()}
        return self._tables[device]
