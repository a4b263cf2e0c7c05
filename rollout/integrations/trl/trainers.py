"""The trainers. Each takes TRL's arguments, and `engine_options`: arguments for the `Engine`, over
those that follow from the config. Each process samples on its own `engine`, whatever `use_vllm`
says."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import trl

from rollout.integrations.trl.colocated import Colocated, without_vllm


class GRPOTrainer(trl.GRPOTrainer):  # type: ignore[misc]
    """TRL's `GRPOTrainer`. With filters or a grammar, its loss gets the sampler's masks."""

    def __init__(
        self,
        model: Any,
        reward_funcs: Any = None,
        args: Any = None,
        *others: Any,
        engine_options: Mapping[str, Any] | None = None,
        **named: Any,
    ) -> None:
        with without_vllm(trl.GRPOTrainer, args):
            super().__init__(model, reward_funcs, args, *others, **named)
        if self.loss_type == "vespo" and "token" not in self.vllm_importance_sampling_mode:
            self.vllm_importance_sampling_correction = False  # It takes no weight per sequence.
        self._colocated = Colocated(self, engine_options)
        self.engine = self._colocated.engine

    def train(self, *arguments: Any, **named: Any) -> Any:
        with self._colocated.aligned():
            return super().train(*arguments, **named)

    def evaluation_loop(self, *arguments: Any, **named: Any) -> Any:
        with self._colocated.aligned():
            return super().evaluation_loop(*arguments, **named)

    def _generate(self, prompts: list[Any]) -> Any:
        with self._colocated.batch(len(prompts)):
            return super()._generate(prompts)

    def _generate_and_score_completions(self, inputs: Any) -> Any:
        return self._colocated.groups.numbered(super()._generate_and_score_completions(inputs))

    def _prepare_inputs(self, inputs: Any) -> Any:
        return self._colocated.groups.next_micro_batch(partial(super()._prepare_inputs, inputs))

    def _get_per_token_logps_and_entropies(self, *arguments: Any, **named: Any) -> Any:
        return self._colocated.logprobs_and_entropies(*arguments, **named)


class RLOOTrainer(trl.RLOOTrainer):  # type: ignore[misc]
    """TRL's `RLOOTrainer`. It also logs the logprob gap, as `GRPOTrainer` does."""

    def __init__(
        self,
        model: Any,
        reward_funcs: Any = None,
        args: Any = None,
        *others: Any,
        engine_options: Mapping[str, Any] | None = None,
        **named: Any,
    ) -> None:
        with without_vllm(trl.RLOOTrainer, args):
            super().__init__(model, reward_funcs, args, *others, **named)
        self._colocated = Colocated(self, engine_options)
        self.engine = self._colocated.engine

    def train(self, *arguments: Any, **named: Any) -> Any:
        with self._colocated.aligned():
            return super().train(*arguments, **named)

    def evaluation_loop(self, *arguments: Any, **named: Any) -> Any:
        with self._colocated.aligned():
            return super().evaluation_loop(*arguments, **named)

    def _generate(self, prompts: list[Any]) -> Any:
        with self._colocated.batch(len(prompts), logs_gap=True):
            return super()._generate(prompts)

    def _generate_and_score_completions(self, inputs: Any) -> Any:
        return self._colocated.groups.numbered(super()._generate_and_score_completions(inputs))

    def _prepare_inputs(self, inputs: Any) -> Any:
        return self._colocated.groups.next_micro_batch(partial(super()._prepare_inputs, inputs))

    def _get_per_token_logps_and_entropies(self, *arguments: Any, **named: Any) -> Any:
        return self._colocated.logprobs_and_entropies(*arguments, **named)


class DistillationTrainer(trl.DistillationTrainer):  # type: ignore[misc]
    """TRL's `DistillationTrainer`. Only the student is aligned, so a teacher may be any model."""

    def __init__(
        self,
        model: Any,
        teacher_model: Any = None,
        args: Any = None,
        *others: Any,
        engine_options: Mapping[str, Any] | None = None,
        **named: Any,
    ) -> None:
        with without_vllm(trl.DistillationTrainer, args):
            super().__init__(model, teacher_model, args, *others, **named)
        self._colocated = Colocated(self, engine_options)
        self.engine = self._colocated.engine

    def train(self, *arguments: Any, **named: Any) -> Any:
        with self._colocated.aligned():
            return super().train(*arguments, **named)

    def evaluation_loop(self, *arguments: Any, **named: Any) -> Any:
        with self._colocated.aligned():
            return super().evaluation_loop(*arguments, **named)

    def _generate(self, prompts: list[Any]) -> Any:
        with self._colocated.batch(len(prompts), logs_gap=True):
            return super()._generate(prompts)
