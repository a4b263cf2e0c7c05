"""FlashInfer's attention in place of ours. Its bits depend on the batch, so the promise is off."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import flashinfer
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rollout.kernels.backend import Backend
from rollout.kernels.cuda.copies import upload
from rollout.kernels.layout import PAGE, Attend, Heads, LayerCache, Spans

_PLAN_BYTES = 1 << 18
_LEAST_WORDS = 32 << 20  # What FlashInfer asks for its partial results.


def with_flashinfer(
    backend: Backend, dtype: torch.dtype, windows: Collection[int | None]
) -> Backend:
    """`windows` are the layers' windows. FlashInfer plans for each of them separately."""
    planner = _Planner(dtype, windows)
    return replace(backend, workspace_words=_workspace_words, plan_attention=planner.plan)


def _table_words(rows: int, max_length: int) -> int:
    """For the block table: where each row starts, how full its last page is, and the pages."""
    return -(-(rows * (2 + -(-max_length // PAGE)) + 1) // 64) * 64


def _workspace_words(heads: Heads, max_rows: int, max_length: int, groups: int, pages: int) -> int:
    partial_results = heads.query * max_rows * (16 if heads.group <= 16 else 64) * (heads.dim + 1)
    return _table_words(max_rows, max_length) + max(partial_results, _LEAST_WORDS) + 1024


def _block_table(spans: Spans, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    last = spans.starts + spans.counts - 1
    tiles = last // PAGE + 1
    (block_table,) = spans.block_tables
    pages = block_table[np.arange(block_table.shape[1]) < tiles[:, None]]
    return _offsets(tiles), upload(pages, device), _pinned(last % PAGE + 1)


def _offsets(counts: NDArray[np.int64]) -> Tensor:
    return _pinned(np.append(0, np.cumsum(counts)))


def _pinned(array: NDArray[np.int64]) -> Tensor:
    return torch.from_numpy(array.astype(np.int32)).pin_memory()


@dataclass(frozen=True)
class _Attention:
    singles: int
    decoders: Mapping[tuple[int, int | None], Any]
    prefillers: Mapping[int | None, Any]
    variant: int = 0

    def __call__(
        self,
        queries: Tensor,
        cache: LayerCache,
        window: int | None,
        out: Tensor,
        group: int = 0,
        sinks: Tensor | None = None,
    ) -> None:
        out = out.view_as(queries)
        assert sinks is None
        if singles := self.singles:
            self.decoders[singles, window].run(queries[:singles], cache[:2], out=out[:singles])
        if singles < len(queries):
            self.prefillers[window].run(queries[singles:], cache[:2], out=out[singles:])

    def in_variant(self, variant: int) -> Attend:
        return self

    def at(self, positions: Tensor, is_live: Tensor) -> Attend:
        """FlashInfer plans each step on the host, so the horizon is 1."""
        return self


class _Planner:
    """Serves one workspace. A decode wrapper has a fixed batch size, so a graph can hold it."""

    def __init__(self, dtype: torch.dtype, windows: Collection[int | None]) -> None:
        self._dtype = dtype
        self._windows = windows
        self._decoders: dict[tuple[int, int | None], Any] = {}
        self._prefillers: dict[int | None, Any] = {}
        self._sent = torch.cuda.Event()

    def plan(self, spans: Spans, heads: Heads, workspace: Tensor, max_length: int) -> Attend:
        singles = spans.leading_singles
        shape = (heads.query, heads.kv, heads.dim, PAGE)
        self._sent.synchronize()  # A wrapper sends each plan through the same pinned buffer.
        for window in self._windows:
            settings = {"window_left": (window or 0) - 1, "q_data_type": self._dtype}
            if singles:
                table = _block_table(spans.rows(slice(singles)), workspace.device)
                decoder = self._decoder(singles, window, workspace, max_length)
                decoder.plan(*table, *shape, **settings)
            if singles < len(spans.counts):
                rest = spans.rows(slice(singles, None))
                table = _block_table(rest, workspace.device)
                prefiller = self._prefiller(window, workspace)
                prefiller.plan(_offsets(rest.counts), *table, *shape, causal=True, **settings)
        self._sent.record()

        return _Attention(singles, self._decoders, self._prefillers)

    def _decoder(self, rows: int, window: int | None, workspace: Tensor, max_length: int) -> Any:
        if (rows, window) not in self._decoders:
            table, floats = workspace.tensor_split([_table_words(rows, max_length)])
            starts, fills, pages = table.tensor_split([rows + 1, 2 * rows + 1])
            floats = floats.view(torch.uint8)
            wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
                floats, "HND", use_cuda_graph=True, use_tensor_cores=True,
                paged_kv_indptr_buffer=starts, paged_kv_indices_buffer=pages,
                paged_kv_last_page_len_buffer=fills,
            )  # fmt: skip
            wrapper.reset_workspace_buffer(floats, floats.new_empty(_PLAN_BYTES))
            self._decoders[rows, window] = wrapper
        return self._decoders[rows, window]

    def _prefiller(self, window: int | None, workspace: Tensor) -> Any:
        if window not in self._prefillers:
            floats = workspace[-_LEAST_WORDS:].view(torch.uint8)  # Clear of any decoder's table.
            self._prefillers[window] = flashinfer.BatchPrefillWithPagedKVCacheWrapper(floats, "HND")
        return self._prefillers[window]
