"""The ring that the device writes its draws to. On a GPU it lies in the host's pinned memory, so
no step needs a download."""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rollout.kernels.backend import Backend
from rollout.sampling.logprobs import Report


class ResultRing:
    """A record is one draw: a row of a `Report`, and the run of a `Mask`."""

    def __init__(self, records: int, top: int, chosen: int, mask_words: int, pinned: bool) -> None:
        def column(width: int, dtype: torch.dtype = torch.int32) -> Tensor:
            return torch.empty(records, width, dtype=dtype, device="cpu", pin_memory=pinned)

        self._report = Report(column(1 + top), column(1 + top + chosen, torch.float32))
        self._masks = column(mask_words), column(1)
        self._kept = column(1)
        self.kept = self._kept.numpy()[:, 0]  # Only under a draft head.
        self.report = self._report.map(Tensor.numpy)
        self.mask_runs, self.mask_sizes = (each.numpy() for each in self._masks)
        self.size, self.cursor = records, 0

    def take(self, records: int) -> int:
        """Returns the first of so many records. The oldest are written over."""
        first, self.cursor = self.cursor, (self.cursor + records) % self.size
        return first

    def record(self, backend: Backend, cursors: Tensor, report: Report) -> None:
        backend.record(self._report.ids, cursors, report.ids)
        backend.record(self._report.logprobs, cursors, report.logprobs)

    def record_masks(self, backend: Backend, cursors: Tensor, runs: Tensor, sizes: Tensor) -> None:
        backend.record(self._masks[0], cursors, runs, sizes)
        backend.record(self._masks[1], cursors, sizes[:, None])

    def record_kept(self, backend: Backend, cursors: Tensor, marks: Tensor) -> None:
        backend.record(self._kept, cursors, marks[:, None])


class Drawn(NamedTuple):
    """The draws of one turn, row by row and within a row step by step. Read it once the device has
    finished that turn, and before it starts the second turn after it."""

    ring: ResultRing
    records: NDArray[np.int64]
    has_extras: bool  # Whether there is more to them than a token and its logprob.

    def kept_first(self, width: int, steps: int) -> tuple["Drawn", NDArray[np.int64]]:
        """Where each row had so many entries: its draws with those that were kept in front, and
        how many those were, [rows, steps]."""
        by_step = self.records.reshape(-1, width, steps).transpose(0, 2, 1)
        is_kept = self.ring.kept[by_step] > 0
        order = np.argsort(~is_kept.reshape(len(by_step), -1), kind="stable")
        records = np.take_along_axis(by_step.reshape(order.shape), order, 1)
        return self._replace(records=records.ravel()), is_kept.sum(2)

    def tokens_and_logprobs(self) -> tuple[NDArray[np.int32], NDArray[np.float32]]:
        report = self.ring.report
        return report.ids[self.records, 0], report.logprobs[self.records, 0]

    def report(self) -> Report:
        return self.ring.report.map(lambda column: column[self.records])

    def masks(self, draws: slice) -> dict[str, NDArray[Any]]:
        records = self.records[draws].tolist()
        sizes = self.ring.mask_sizes[records, 0].astype(np.int64)
        runs = [self.ring.mask_runs[at, :n] for at, n in zip(records, sizes.tolist(), strict=True)]
        return {"mask_words": np.concatenate(runs), "mask_sizes": sizes}
