"""The ids that each row could have drawn."""

import numpy as np
import torch
from torch import Tensor


def kept_ids(
    logits: Tensor, scale: Tensor, cutoff: Tensor | None, tokens: Tensor, wanted: Tensor
) -> tuple[Tensor, Tensor]:
    words = -(-logits.shape[1] // 32)
    runs, lengths = np.zeros((len(logits), words), np.int32), np.zeros(len(logits), np.int32)
    for row in wanted.nonzero()[:, 0].tolist():
        kept = np.zeros(32 * words, bool)
        if scale[row] != 0:
            floor = max(
                torch.finfo(torch.float32).min, -np.inf if cutoff is None else float(cutoff[row])
            )
            kept[: logits.shape[1]] = (logits[row] >= floor).numpy()
        kept[max(int(tokens[row]), 0)] = True
        ids = np.flatnonzero(kept)
        run = ids if len(ids) < words else np.packbits(kept, bitorder="little").view(np.int32)
        runs[row, : len(run)], lengths[row] = run, len(run)
    return torch.from_numpy(runs), torch.from_numpy(lengths)
