"""Warns when a resumed run cannot repeat the original, as TRL's checkpoint lacks some state."""

import warnings
from typing import Any

from transformers import TrainerCallback


class ResumeCheck(TrainerCallback):  # type: ignore[misc]
    def on_train_begin(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        if not state.global_step:
            return
        # Distillation's config has none of the three settings that are read with a default.
        micro_steps = state.global_step * args.gradient_accumulation_steps
        per_batch = getattr(args, "steps_per_generation", 1) * getattr(args, "num_iterations", 1)
        syncs = getattr(args, "sync_ref_model", False)
        has_synced = syncs and state.global_step >= args.ref_model_sync_steps
        unsaved = {
            "its shuffler's state, which matters after the first epoch (shuffle the dataset "
            "yourself, and set shuffle_dataset=False)": args.shuffle_dataset and state.epoch >= 1,
            "the batch that it was in the middle of (choose save_steps so that checkpoints fall "
            "between batches)": micro_steps % per_batch,
            "the reference model that sync_ref_model changes": has_synced,
        }
        for what in filter(unsaved.get, unsaved):
            warnings.warn(
                f"this run will differ from one that was never stopped: TRL does not save {what}",
                stacklevel=2,
            )
