"""The sampler's tensors. They have fixed addresses, so that a CUDA graph can use them."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rollout.kernels.batch import LISTED_STOP_IDS, Draws, Processors

SETTINGS = np.dtype(
    [
        ("draw_scale", np.float32),  # 0 is greedy.
        ("scale", np.float32),
        ("report_scale", np.float32),
        ("top_p", np.float32),
        ("log_min_p", np.float32),
        ("top_k", np.int32),
        ("has_filter", np.int32),
        ("top_logprobs", np.int32),
        ("chosen_count", np.int32),
        ("reports_filtered", np.int32),
        ("returns_mask", np.int32),
        ("row", np.int32),
        ("stop_ids", np.int32, LISTED_STOP_IDS),
    ]
)
"""Of one row. On the device each field is a column, with an entry for each row of the logits."""

_SETTINGS_WORDS, _DRAW_WORDS = SETTINGS.itemsize // 4, len(Draws._fields) - 1
_PROCESSOR_WORDS = len(Processors._fields) - 1
COLUMNS = _SETTINGS_WORDS + _DRAW_WORDS + _PROCESSOR_WORDS
_EDITS_PER_ENTRY = 32  # On average. More are sent to a tensor of their own, outside the graphs.


class Buffers(NamedTuple):
    state: Tensor  # As in `Backend.advance`: each row's, and then each entry's under a draft head.
    counts: Tensor  # As in `Backend.process_logits`.
    columns: Tensor
    edits: Tensor
    logits: Tensor
    processed: Tensor
    candidates: Tensor  # The filters' workspace.

    @classmethod
    def carve(cls, take: Callable[..., Tensor], rows: int, entries: int, vocab: int) -> "Buffers":
        return cls(
            take((rows + entries, 3), torch.int64),
            take((rows, vocab), torch.int32),
            take((COLUMNS * entries,), torch.int32),
            take((_EDITS_PER_ENTRY * entries, 2), torch.int32),
            *(take((entries, vocab), torch.float32) for _ in range(3)),
        )


def lay_out(
    size: int, settings: NDArray[np.void], draws: NDArray[np.int64], processors: NDArray[np.int32]
) -> NDArray[np.int32]:
    """All the columns as one array. Padding draws greedily for the spare row, and records nothing.

    `draws` and `processors` have the one-dimensional fields of `Draws` and of `Processors`.
    """
    padding = np.zeros(COLUMNS, np.int32)
    padding[:_SETTINGS_WORDS] = plain_settings(1).view(np.int32)
    padding[[_SETTINGS_WORDS + Draws._fields.index("cursors"), -_PROCESSOR_WORDS]] = -1
    columns = np.repeat(padding[:, None], size, 1)
    words = np.vstack((settings.view(np.int32).reshape(-1, _SETTINGS_WORDS).T, draws, processors))
    columns[: len(words), : len(settings)] = words
    return columns


def named(buffer: Tensor, size: int, edits: Tensor) -> tuple[dict[str, Tensor], Draws, Processors]:
    """Views of what `lay_out` returned, once that is at the start of a buffer on the device."""
    columns = buffer[: COLUMNS * size].view(COLUMNS, size)
    settings, stop_ids, draws, processors = columns.split(
        [_SETTINGS_WORDS - LISTED_STOP_IDS, LISTED_STOP_IDS, _DRAW_WORDS, _PROCESSOR_WORDS]
    )
    by_name = {
        name: column.view(torch.float32) if SETTINGS[name] == np.float32 else column
        for name, column in zip(SETTINGS.names or (), settings.unbind(), strict=False)
    }
    penalties = processors[3:6].view(torch.float32)
    processing = (*processors[:3], *penalties, *processors[6:], edits)
    return by_name, Draws._make((*draws, stop_ids)), Processors._make(processing)


def plain_settings(rows: int) -> NDArray[np.void]:
    """Greedy, with no filter and no stop id."""
    settings = np.zeros(rows, SETTINGS)
    settings[["scale", "report_scale", "top_p", "log_min_p"]] = 1, 1, 1, -np.inf
    settings["stop_ids"] = -1
    return settings
