"""TRL's `GRPOTrainer`, sampling on the engine and scoring with the sampler's bits."""

import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from rollout import train
from rollout.api import Engine
from rollout.errors import ModelError
from rollout.integrations.trl_generation import Generation, sampling_params
from rollout.sampling.params import ScoringParams
from rollout.train.scoring import score

try:
    import trl
    from trl import GRPOConfig
except ImportError as error:
    raise ImportError('this module needs TRL: pip install "rollout-engine[trl]"') from error

__all__ = ["GRPOConfig", "GRPOTrainer"]

_TESTED = "1.20"
_SEAMS = ("_generate", "_generate_single_turn", "_get_per_token_logps_and_entropies")


class GRPOTrainer(trl.GRPOTrainer):  # type: ignore[misc]
    """Takes TRL's arguments. Each process samples on its own `engine`, whatever `use_vllm` says.

    Args:
        engine_options: Arguments for the `Engine`, over those that follow from the config.
    """

    def __init__(
        self,
        model: Any,
        reward_funcs: Any = None,
        args: Any = None,
        *others: Any,
        engine_options: Mapping[str, Any] | None = None,
        **named: Any,
    ) -> None:
        _check_version()
        with _without_vllm(args):
            super().__init__(model, reward_funcs, args, *others, **named)
        if getattr(self, "aux_loss_enabled", False):
            raise ModelError(
                "an aligned model has no load-balancing loss: set router_aux_loss_coef=0"
            )
        if self.loss_type == "vespo" and "token" not in self.vllm_importance_sampling_mode:
            self.vllm_importance_sampling_correction = False  # It takes no weight per sequence.
        _warn_of_a_gap(self)
        params = sampling_params(self)
        options = _engine_options(self) | dict(engine_options or {})
        self.engine = Engine(self.model, load="empty", **options)
        self._arithmetic: dict[str, Any] = {
            name: options[name] for name in ("dtype", "kv_dtype", "vocab_limit") if name in options
        }
        self._is_aligned = False
        self._batches: Counter[tuple[int, bool]] = Counter()

        # TRL's vLLM path is the one that keeps the sampler's logprobs, and logs their gap.
        self.use_vllm, self.vllm_mode, self._last_loaded_step = True, "colocate", -1
        sleeps = self.args.vllm_enable_sleep_mode
        self.vllm_generation = Generation(self.engine, params, sleeps=sleeps)

    def train(self, *arguments: Any, **named: Any) -> Any:
        with self._aligned():
            return super().train(*arguments, **named)

    def evaluation_loop(self, *arguments: Any, **named: Any) -> Any:
        with self._aligned():
            return super().evaluation_loop(*arguments, **named)

    @contextmanager
    def _aligned(self) -> Iterator[None]:
        """Outside it the models are as TRL leaves them, so `model.generate` works."""
        if self._is_aligned:
            yield
            return
        self._is_aligned = True
        models = [each for each in (self.model, self.ref_model) if each is not None]
        try:
            for model in models:
                train.align(model, **self._arithmetic)
            yield
        finally:
            self._is_aligned = False
            for model in models:
                train.unalign(model)

    def _generate(self, prompts: list[Any]) -> Any:
        """Samples are numbered across ranks, and the seed follows from what a checkpoint holds."""
        moment = (self.state.global_step, self.model.training)
        self._batches = Counter({moment: self._batches[moment] + 1})
        key = (self.args.seed, moment, self._batches[moment])
        first_sample = self.accelerator.process_index * len(prompts)
        with self.vllm_generation.batch(self.model, key, first_sample):
            return super()._generate(prompts)

    def _get_per_token_logps_and_entropies(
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
            masks = [
                self.vllm_generation.masks.from_trl(ids[real[cut:]]) for ids, (_, real) in pairs
            ]
        params = ScoringParams(temperature=self.temperature, entropy=compute_entropy)
        logprobs, entropies = [], []
        for some in (slice(start, start + size) for start in range(0, len(rows), size)):
            inputs = prompts[some], completions[some], params, masks and masks[some]
            scored = score(model, *inputs, masks_entropy=False)  # As TRL defines its entropy.
            logprobs += scored[0]
            entropies += scored[1]

        def padded(values: list[Tensor]) -> Tensor:
            real = attention_mask[:, cut:].bool()
            return values[0].new_zeros(real.shape).masked_scatter(real, torch.cat(values))

        return padded(logprobs), padded(entropies) if compute_entropy else None, None


def _check_version() -> None:
    if trl.__version__.startswith(f"{_TESTED}."):
        return
    advice = f'rollout-engine is tested with TRL {_TESTED}: pip install "trl=={_TESTED}.*"'
    if missing := [name for name in _SEAMS if not hasattr(trl.GRPOTrainer, name)]:
        raise ImportError(f"TRL {trl.__version__} has no GRPOTrainer.{missing[0]}. {advice}")
    warnings.warn(
        f"TRL {trl.__version__} is untested, so check that sampling/sampling_logp_difference/max "
        f"is logged as 0. {advice}",
        stacklevel=3,
    )


def _warn_of_a_gap(trainer: Any) -> None:
    causes = {
        "neftune_noise_alpha adds noise to the trainer's embeddings, and none to the sampler's": (
            trainer.args.neftune_noise_alpha
        ),
        "rollout_func brings logprobs of its own, and no masks": trainer.rollout_func,
    }
    for cause in filter(causes.get, causes):
        warnings.warn(f"{cause}, so the logprob gap may not be 0", stacklevel=3)


@contextmanager
def _without_vllm(args: Any) -> Iterator[None]:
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
