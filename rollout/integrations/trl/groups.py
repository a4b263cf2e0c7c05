"""Keeps the samples of a prompt in one micro-batch, where the aligned model computes it once."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from trl.trainer.utils import permute_sequence_dict

Batch = dict[str, Any]
_PLACE = "place_in_generation"


class Regrouper:
    """TRL shuffles what it has generated, and cuts that into micro-batches. This moves samples only
    between those of one optimiser step, so each step has the samples that TRL gave it."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._generated: Batch = {}
        # These two depend on which samples share a micro-batch.
        self._is_allowed = (
            getattr(trainer, "loss_type", None) != "bnpo"
            and getattr(trainer, "top_entropy_quantile", 1) == 1
        )

    def numbered(self, generated: Batch) -> Batch:
        """As generated, a prompt's samples are side by side."""
        if not (self._is_allowed and self._trainer.model.training):
            return generated
        self._generated = generated
        return generated | {_PLACE: torch.arange(len(generated["prompt_ids"]))}

    def next_micro_batch(self, prepare: Callable[[], Batch]) -> Batch:
        """`prepare` is TRL's way to it, which may generate."""
        if _PLACE not in (prepared := prepare()):
            return prepared
        trainer, args = self._trainer, self._trainer.args
        buffered, count = trainer._buffered_inputs, args.steps_per_generation
        period = count * trainer.num_iterations
        start = trainer._step - trainer._step % period
        by_steps = defaultdict(list)
        for index in range(count):
            micro_steps = range(start + index, start + period, count)
            by_steps[tuple(n // args.gradient_accumulation_steps for n in micro_steps)].append(
                index
            )
        for indexes in by_steps.values():
            places = torch.cat([buffered[index][_PLACE] for index in indexes]).sort().values
            for index, some in zip(indexes, places.chunk(len(indexes)), strict=True):
                buffered[index] = permute_sequence_dict(self._generated, some)
        self._generated = {}
        regrouped: Batch = buffered[trainer._step % count]
        return regrouped
