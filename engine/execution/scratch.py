"""The device tensors that are not weights. All have fixed addresses, and sleep discards them."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from rollout.engine.cache.states import LAG
from rollout.engine.execution.inputs import SHARED_COLUMNS
from rollout.engine.execution.kv_pool import KVPool
from rollout.engine.execution.regions import Carver
from rollout.engine.execution.state_pool import StatePool
from rollout.engine.models.heads import Head
from rollout.engine.models.layers.decoder import Decoder, Stack
from rollout.engine.models.layers.rope import RoPE
from rollout.engine.scheduling.drafts import DEPTH, HEAD_DEPTH, HEAD_HORIZON
from rollout.engine.scheduling.scheduler import Limits
from rollout.kernels.backend import Backend
from rollout.kernels.recurrent import FOLD, RUN_WORDS, TOKEN_WORDS
from rollout.sampling.buffers import COLUMNS, Buffers

DRAFT_VOCABULARY = 32_768  # Of a head that shares the policy's output layer.
PLACES = HEAD_HORIZON + HEAD_DEPTH + 1


class PassBuffers(NamedTuple):
    """What one forward pass is staged in."""

    inputs: Tensor
    attention: list[Tensor]  # A workspace for each shape of heads.

    @classmethod
    def carve(cls, carver: Carver, model: Stack, backend: Backend, limits: Limits) -> "PassBuffers":
        groups = len(limits.groups)
        sizes = limits.entries, limits.length, groups, limits.pages
        inputs = carver.take(((SHARED_COLUMNS + 2 * groups) * limits.step_tokens,), torch.int32)
        words = (backend.workspace_words(heads, *sizes) for heads in model.head_shapes)
        return cls(inputs, [carver.take((each,), torch.int32) for each in words])


@dataclass(frozen=True)
class Scratch:
    pool: KVPool
    rope_tables: dict[RoPE, Tensor]
    sampler: Buffers
    step: PassBuffers
    states: StatePool
    run_table: Tensor

    @classmethod
    def carve(
        cls, carver: Carver, model: Decoder, backend: Backend, limits: Limits, *, fp8_kv: bool
    ) -> "Scratch":
        recurrent = [each.heads for each in model.recurrent_layers]
        ring, run_words = FOLD + LAG + DEPTH * limits.speculates, RUN_WORDS + TOKEN_WORDS
        return cls(
            pool=KVPool.carve(carver, model, backend, limits, fp8_kv=fp8_kv),
            rope_tables=_rope_tables(carver, model, limits),
            sampler=Buffers.carve(carver.take, limits.table_rows, limits.entries, model.vocab_size),
            step=PassBuffers.carve(carver, model, backend, limits),
            states=StatePool.carve(
                carver.take, recurrent, limits.state_slots * bool(recurrent), ring, model.dtype
            ),
            run_table=carver.take((run_words * limits.step_tokens * bool(recurrent),), torch.int32),
        )


@dataclass(frozen=True)
class HeadScratch:
    """A draft head's. Its pool has the page numbers of the policy's."""

    pool: KVPool
    rope_tables: dict[RoPE, Tensor]
    follow: PassBuffers
    extend: PassBuffers
    tapped: Tensor  # [step tokens, taps * the policy's width]
    targets: Tensor  # [step tokens]: the row whose state each token's output becomes, or 0.
    states: Tensor  # [rows, width]
    output: Tensor  # [draft vocabulary, width]: the policy's rows, if it has none of its own.
    ids: Tensor  # [draft vocabulary]
    guess_columns: Tensor  # As the sampler's.
    # These are a `DraftBatch`'s.
    places: Tensor
    cursors: Tensor
    chain: Tensor
    entries: Tensor

    @classmethod
    def carve(
        cls, carver: Carver, head: Head, backend: Backend, limits: Limits, *, fp8_kv: bool
    ) -> "HeadScratch":
        take, rows, tokens = carver.take, limits.table_rows, limits.step_tokens
        ids = head.output.shape[0] if head.output else min(head.policy_vocab, DRAFT_VOCABULARY)
        return cls(
            pool=KVPool.carve(carver, head, backend, limits, fp8_kv=fp8_kv),
            rope_tables=_rope_tables(carver, head, limits),
            follow=PassBuffers.carve(carver, head, backend, limits),
            extend=PassBuffers.carve(carver, head, backend, limits),
            tapped=take((tokens, len(head.taps) * head.policy_width), head.dtype),
            targets=take((tokens,), torch.int64),
            states=take((rows, head.width), head.dtype),
            output=take((0 if head.output else ids, head.width), head.dtype),
            ids=take((ids,), torch.int64),
            guess_columns=take((COLUMNS * limits.entries,), torch.int32),
            places=take((rows * PLACES, 3), torch.int32),
            cursors=take((2, rows), torch.int64),
            chain=take((HEAD_DEPTH + 2, rows, 3), torch.int64),
            entries=take((3 * limits.entries,), torch.int64),
        )


def _rope_tables(carver: Carver, model: Stack, limits: Limits) -> dict[RoPE, Tensor]:
    return {
        each: carver.take((limits.length, 2 * len(each.frequencies)), torch.float32)
        for each in model.ropes
    }
