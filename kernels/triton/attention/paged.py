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
    parts: list[Callable[..., None]]
    variant: int

    def __call__(self, queries: Tensor, cache: LayerCache, window: int | None, out: Tensor) -> None:
        for part in self.parts:
            part(queries, cache, window, out)


def _work_words(rows: int, max_length: int) -> int:
    return -(-decode_plan.work_words(rows, max_length) // 4) * 4  # Aligns the states to 16 bytes.


def workspace_words(heads: Heads, max_rows: int, max_length: int) -> int:
    return _work_words(max_rows, max_length) + decode.state_words(heads, max_rows, max_length)


def plan_attention(
    spans: Spans, heads: Heads, workspace: Tensor, max_length: int, *, card: Card
) -> Attend:
    """If every row has one token, the launches depend on the number of rows and the variant, and
    read the rest from the workspace. A CUDA graph of them then serves every later plan like it."""
    singles = spans.leading_singles
    parts: list[Callable[..., None]] = []
    has_wide = False
    if singles:
        work = decode_plan.work_list(
            spans.starts[:singles], spans.pages[:singles], heads, card.processors
        )
        has_wide = bool(work[1])
        parts.append(
            partial(
                decode.attend,
                tokens=singles,
                work=upload_into(workspace, work),
                states=workspace[_work_words(singles, max_length) :].view(torch.float32),
                heads=heads,
                max_length=max_length,
                has_wide=has_wide,
                card=card,
            )
        )
    if singles < len(spans.counts):
        work, blocks = prefill.work_list(spans.rows(slice(singles, None)), singles, heads)
        sent = upload(work, workspace.device)
        parts.append(partial(prefill.attend, blocks=blocks, work=sent, heads=heads, card=card))
    return _Attention(parts, int(has_wide))
