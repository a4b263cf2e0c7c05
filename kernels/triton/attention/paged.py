"""Paged causal attention: each row goes to the decode or the prefill kernel, with equal bits."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from rollout.kernels.cuda.copies import upload, upload_into
from rollout.kernels.layout import Attend, Heads, LayerCache, Spans
from rollout.kernels.triton.attention import decode, decode_plan, latent, prefill
from rollout.kernels.triton.gemm.tiling import Card
from rollout.kernels.triton.quantise import attach_fp8

_HAS_WIDE, _HAS_DRAFTS = 1, 2  # The bits of a variant.


@dataclass(frozen=True)
class _Attention:
    # Each kernel, with its work list for each cache group.
    decode: tuple[Callable[..., None], list[Tensor]] | None
    prefill: tuple[Callable[..., None], list[Tensor]] | None
    variant: int
    progress: tuple[Tensor, Tensor] | None  # The decoded tokens' positions, and which are live.
    feeds_fp8: bool

    def __call__(
        self,
        queries: Tensor,
        cache: LayerCache,
        window: int | None,
        out: Tensor,
        group: int = 0,
        sinks: Tensor | None = None,
    ) -> None:
        operands, prefill = (queries, cache, window, out), None
        fp8 = attach_fp8(out, self.feeds_fp8)
        if self.prefill:
            attend, work = self.prefill
            prefill = partial(attend, *operands, work=work[group], fp8=fp8, sinks=sinks)
        if self.decode:
            attend, work = self.decode
            attend(
                *operands,
                work=work[group],
                progress=self.progress,
                prefill=prefill,
                fp8=fp8,
                sinks=sinks,
            )
        elif prefill:
            prefill()

    def in_variant(self, variant: int) -> Attend:
        if self.decode is None:
            return self
        attend, work = self.decode
        attend = partial(attend, has_wide=bool(variant & _HAS_WIDE))
        return replace(self, decode=(attend, work), variant=variant)

    def at(self, positions: Tensor, is_live: Tensor) -> Attend:
        return replace(self, progress=(positions, is_live))


def _work_words(rows: int, max_length: int) -> int:
    return -(-decode_plan.work_words(rows, max_length) // 4) * 4  # Aligns the states to 16 bytes.


def workspace_words(heads: Heads, max_rows: int, max_length: int, groups: int, pages: int) -> int:
    states = decode_plan.most_states(max_rows, max_length, pages) * decode.state_words(heads)
    return groups * _work_words(max_rows, max_length) + states


def plan_attention(
    spans: Spans,
    heads: Heads,
    workspace: Tensor,
    max_length: int,
    *,
    card: Card,
    feeds_fp8: bool = False,
) -> Attend:
    """If every row has one token, the launches depend on the number of rows and the variant, and
    read the rest from the workspace. A CUDA graph of them then serves every later plan like it."""
    if heads.latent:  # Its kernel gives all of an item's tokens the same keys.
        spans = replace(spans, width=1)
    singles, has_wide, has_drafts = spans.leading_singles, False, spans.width > 1
    decoding = prefilling = progress = None
    if singles:
        words = _work_words(singles, max_length)
        states = workspace[len(spans.block_tables) * words :].view(torch.float32)
        room = len(states) // decode.state_words(heads)
        lists = decode_plan.work_list(spans.rows(slice(singles)), heads, card.processors, room)
        has_wide = bool(lists[0][1])
        attend = partial(
            latent.decode if heads.latent else partial(decode.attend, has_drafts=has_drafts),
            tokens=singles,
            states=states,
            heads=heads,
            max_length=max_length,
            has_wide=has_wide,
            card=card,
        )
        sent = [upload_into(workspace[at * words :], each) for at, each in enumerate(lists)]
        decoding, progress = (attend, sent), decode_plan.planned_progress(sent[0], singles)
    if singles < len(spans.counts):
        lists, blocks = prefill.work_list(spans.rows(slice(singles, None)), singles, heads)
        sent = [upload(each, workspace.device) for each in lists]
        kernel = latent.prefill if heads.latent else prefill.attend
        prefilling = partial(kernel, blocks=blocks, heads=heads, card=card), sent
    # A program has only one head of a token.
    has_whole_blocks = heads.dim in (128, 256) and not heads.latent
    variant = has_wide * _HAS_WIDE | has_drafts * _HAS_DRAFTS
    return _Attention(decoding, prefilling, variant, progress, feeds_fp8 and has_whole_blocks)
