"""Paged causal attention: each row goes to the decode or the prefill kernel, with equal bits."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from rollout.kernels.cuda.copies import upload, upload_into
from rollout.kernels.layout import Attend, Heads, LayerCache, Spans
from rollout.kernels.triton.attention import decode, decode_plan, prefill
from rollout.kernels.triton.gemm.tiling import Card


@dataclass(frozen=True)
class _Attention:
    parts: list[tuple[Callable[..., None], list[Tensor]]]  # With each cache group's work list.
    variant: int

    def __call__(
        self, queries: Tensor, cache: LayerCache, window: int | None, out: Tensor, group: int = 0
    ) -> None:
        for attend, work in self.parts:
            attend(queries, cache, window, out, work=work[group])


def _work_words(rows: int, max_length: int) -> int:
    return -(-decode_plan.work_words(rows, max_length) // 4) * 4  # Aligns the states to 16 bytes.


def workspace_words(heads: Heads, max_rows: int, max_length: int, groups: int = 1) -> int:
    states = decode.state_words(heads, max_rows, max_length)
    return groups * _work_words(max_rows, max_length) + states


def plan_attention(
    spans: Spans, heads: Heads, workspace: Tensor, max_length: int, *, card: Card
) -> Attend:
    """If every row has one token, the launches depend on the number of rows and the variant, and
    read the rest from the workspace. A CUDA graph of them then serves every later plan like it."""
    singles = spans.leading_singles
    parts: list[tuple[Callable[..., None], list[Tensor]]] = []
    has_wide = False
    if singles:
        lists = decode_plan.work_list(
            spans.starts[:singles], spans.block_tables[:, :singles], heads, card.processors
        )
        has_wide, words = bool(lists[0][1]), _work_words(singles, max_length)
        attend = partial(
            decode.attend,
            tokens=singles,
            states=workspace[len(lists) * words :].view(torch.float32),
            heads=heads,
            max_length=max_length,
            has_wide=has_wide,
            card=card,
        )
        sent = [upload_into(workspace[at * words :], each) for at, each in enumerate(lists)]
        parts.append((attend, sent))
    if singles < len(spans.counts):
        lists, blocks = prefill.work_list(spans.rows(slice(singles, None)), singles, heads)
        sent = [upload(each, workspace.device) for each in lists]
        parts.append((partial(prefill.attend, blocks=blocks, heads=heads, card=card), sent))
    return _Attention(parts, int(has_wide))
