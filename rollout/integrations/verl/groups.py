"""Keeps the samples of a prompt in one micro-batch, where the aligned model computes it once."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from verl.utils import tensordict_utils
from verl.utils.device import get_device_id

_LARGEST_UNIT = 64


def in_groups(run: Callable[[Any], dict[str, Any]], batch: Any, ranks: Any) -> dict[str, Any]:
    """Runs a rank's batch sorted by its ids, and returns the outputs in the batch's own order.

    verl normalises a loss over the whole batch, so the order changes no more than the rounding.
    """
    if _setting(batch, "force_group_size", 1) > 1:
        return run(batch)
    rows = [row.cpu().numpy() for row in batch["input_ids"].unbind()]
    order = sorted(range(len(rows)), key=lambda index: rows[index].tobytes())
    ordered = tensordict_utils.index_select_tensor_dict(batch, order)
    if _setting(batch, "use_dynamic_bsz", True):
        starts = response_starts(batch, [len(row) for row in rows])
        prompts = Counter(row[:start].tobytes() for row, start in zip(rows, starts, strict=True))
        lengths = torch.tensor([len(rows[index]) for index in order])
        unit = _unit(lengths, max(prompts.values()), batch["max_token_len_per_gpu"], ranks)
        tensordict_utils.assign_non_tensor(ordered, force_group_size=unit)
    result, places = run(ordered), torch.tensor(order).argsort().tolist()
    for name, nested in result["model_output"].items():
        parts = nested.unbind()
        restored = [parts[place] for place in places]
        result["model_output"][name] = torch.nested.as_nested_tensor(restored, layout=torch.jagged)
    return result


def response_starts(batch: Any, lengths: list[int]) -> list[int]:
    """Where a batch does not say, as in supervised training, every token is scored."""
    if "responses" not in batch or not batch["responses"].is_nested:
        return [1] * len(lengths)
    counts = batch["responses"].offsets().diff().tolist()
    return [length - count for length, count in zip(lengths, counts, strict=True)]


def _unit(lengths: torch.Tensor, group: int, tokens: int, ranks: Any) -> int:
    """verl balances dynamic micro-batches by length, but can keep so many neighbours together. This
    is the most, up to a group, that fit in one on every rank."""
    fitting = [
        size <= group and len(lengths) % size == 0 and lengths.view(-1, size).sum(1).max() <= tokens
        for size in range(1, _LARGEST_UNIT + 1)
    ]
    agreed = torch.tensor([int(each) for each in fitting], device=get_device_id())
    dist.all_reduce(agreed, dist.ReduceOp.MIN, ranks)
    return 1 + max(agreed.nonzero().flatten().tolist(), default=0)


def _setting(batch: Any, name: str, default: Any) -> Any:
    return tensordict_utils.get_non_tensor_data(batch, name, default)
