"""What every one of TRL's trainers gets: an engine in its process, and aligned models."""

import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
import trl
from torch import Tensor

from rollout import train
from rollout.api import Engine
from rollout.engine.fingerprint import TRAINER_SETTINGS
from rollout.errors import ModelError
from rollout.integrations.trl.generation import Generation, sampling_params
from rollout.integrations.trl.groups import Regrouper
from rollout.integrations.trl.resuming import ResumeCheck
from rollout.results import Rollout
from rollout.sampling.params import ScoringParams
from rollout.train.scoring import score

_TESTED = "1.20"
_SEAMS = ("_generate", "_generate_single_turn")
_GAP = "sampling/sampling_logp_difference/max"


class Colocated:
    """Takes the place of a trainer's vLLM. Make it once TRL has set the trainer up."""

    def __init__(self, trainer: Any, engine_options: Mapping[str, Any] | None) -> None:
        if getattr(trainer, "aux_loss_enabled", False):
            raise ModelError(
                "an aligned model has no load-balancing loss: set router_aux_loss_coef=0"
            )
        _warn_of_a_gap(trainer)
        trainer.add_callback(ResumeCheck())
        params = sampling_params(trainer)
        options = _engine_options(trainer) | dict(engine_options or {})
        self.engine = Engine(trainer.model, load="empty", **options)
        self._trainer, self._is_aligned, self.groups = trainer, False, Regrouper(trainer)
        self._arithmetic: dict[str, Any] = {
            name: options[name] for name in TRAINER_SETTINGS if name in options
        }
        self._batches: Counter[tuple[int, bool]] = Counter()
        sleeps = trainer.args.vllm_enable_sleep_mode
        self._generation = Generation(self.engine, params, sleeps=sleeps)

        # TRL's vLLM path is the one that takes ids, and in GRPO keeps the sampler's logprobs.
        trainer.use_vllm, trainer.vllm_mode, trainer._last_loaded_step = True, "colocate", -1
        trainer.vllm_generation = self._generation

    @contextmanager
    def aligned(self) -> Iterator[None]:
        """Outside it the models are as TRL leaves them, so `model.generate` works."""
        if self._is_aligned:
            yield
            return
        self._is_aligned, trainer = True, self._trainer
        models = [m for m in (trainer.model, getattr(trainer, "ref_model", None)) if m is not None]
        try:
            for model in models:
                train.align(model, **self._arithmetic)
            yield
        finally:
            self._is_aligned = False
            for model in models:
                train.unalign(model)

    @contextmanager
    def batch(self, size: int, *, logs_gap: bool = False) -> Iterator[None]:
        """Samples are numbered across ranks, and the seed follows from what a checkpoint holds."""
        trainer, state = self._trainer, self._trainer.state
        moment = (state.global_step, trainer.model.training)
        self._batches = Counter({moment: self._batches[moment] + 1})
        key = (trainer.args.seed, moment, self._batches[moment])
        with self._generation.batch(trainer.model, key, trainer.accelerator.process_index * size):
            yield
        is_logged = (state.global_step + 1) % (state.logging_steps or 1) == 0
        if logs_gap and (is_logged or not trainer.model.training):
            self._log_gap(self._generation.first_turns)

    def _log_gap(self, rollouts: list[Rollout]) -> None:
        """It takes a forward pass, so it is only for a step that is logged."""
        trainer, gaps = self._trainer, []
        size = trainer.args.per_device_train_batch_size
        for some in (rollouts[start : start + size] for start in range(0, len(rollouts), size)):
            ids = [each.prompt_ids for each in some], [each.token_ids for each in some]
            with torch.no_grad():
                own = torch.cat(train.logprob(trainer.model, *ids, temperature=trainer.temperature))
            gaps.append(own - own.new_tensor([x for each in some for x in each.logprobs]))
        largest = trainer.accelerator.gather(torch.cat(gaps).abs().max()).max().item()
        trainer._metrics["train" if trainer.model.training else "eval"][_GAP].append(largest)

    def logprobs_and_entropies(
        self,
        model: Any,
        input_ids: Tensor,
        attention_mask: Tensor,
        logits_to_keep: int,
        batch_size: int | None = None,
        compute_entropy: bool = False,
        *,
        sampling_mask: Tensor | None = None,
        **unused: Any,
    ) -> tuple[Tensor, Tensor | None, None]:
        cut, size = input_ids.shape[1] - logits_to_keep, batch_size or len(input_ids)
        rows = list(zip(input_ids.cpu().numpy(), attention_mask.bool().cpu().numpy(), strict=True))
        prompts = [ids[:cut][real[:cut]] for ids, real in rows]
        completions = [ids[cut:][real[cut:]] for ids, real in rows]
        masks = None
        if sampling_mask is not None:
            pairs = zip(sampling_mask.cpu().numpy(), rows, strict=True)
            masks = [self._generation.masks.from_trl(ids[real[cut:]]) for ids, (_, real) in pairs]
        params = ScoringParams(temperature=self._trainer.temperature, entropy=compute_entropy)
        logprobs, entropies = list[Tensor](), list[Tensor]()
        for some in (slice(start, start + size) for start in range(0, len(rows), size)):
            scored = score(
                model, prompts[some], completions[some], params, masks=masks and masks[some],
                masks_entropy=False,  # As TRL defines its entropy.
            )  # fmt: skip
            logprobs += scored.logprobs
            entropies += scored.entropy or ()

        def padded(values: list[Tensor]) -> Tensor:
            real = attention_mask[:, cut:].bool()
            return values[0].new_zeros(real.shape).masked_scatter(real, torch.cat(values))

        return padded(logprobs), padded(entropies) if compute_entropy else None, None


def _check_version(kind: type) -> None:
    if trl.__version__.startswith(f"{_TESTED}."):
        return
    advice = f'rollout-engine is tested with TRL {_TESTED}: pip install "trl=={_TESTED}.*"'
    if missing := [name for name in _SEAMS if not hasattr(kind, name)]:
        raise ImportError(f"TRL {trl.__version__} has no {kind.__name__}.{missing[0]}. {advice}")
    warnings.warn(
        f"TRL {trl.__version__} is untested, so check that {_GAP} is logged as 0. {advice}",
        stacklevel=5,
    )


def _warn_of_a_gap(trainer: Any) -> None:
    causes = {
        "neftune_noise_alpha adds noise to the trainer's embeddings, and none to the sampler's": (
            trainer.args.neftune_noise_alpha
        ),
        "rollout_func brings logprobs of its own, and no masks": getattr(
            trainer, "rollout_func", None
        ),
    }
    for cause in filter(causes.get, causes):
        warnings.warn(f"{cause}, so the logprob gap may not be 0", stacklevel=4)


@contextmanager
def without_vllm(kind: type, args: Any) -> Iterator[None]:
    """For the time that TRL sets up a trainer of this kind."""
    _check_version(kind)
    if args is None:
        yield
        return
    if args.vllm_tensor_parallel_size > 1 or (args.use_vllm and args.vllm_mode == "server"):
        raise ModelError(
            "each process samples on an engine of its own, so leave vllm_mode at 'colocate' and "
            "vllm_tensor_parallel_size at 1"
        )
    wanted, args.use_vllm = args.use_vllm, False
    try:
        yield
    finally:
        args.use_vllm = wanted


def _engine_options(trainer: Any) -> dict[str, Any]:
    args, device = trainer.args, trainer.accelerator.device
    options = {
        "tokenizer": trainer.processing_class,
        "device": device,
        "dtype": "bfloat16" if args.bf16 else "float16" if args.fp16 else trainer.model.dtype,
        "max_model_len": args.vllm_max_model_length,
    }
    if device.type == "cuda":
        total = torch.cuda.get_device_properties(device).total_memory
        options["memory"] = int(args.vllm_gpu_memory_utilization * total)
    return options
