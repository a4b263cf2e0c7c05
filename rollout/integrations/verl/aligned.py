"""verl's FSDP engine with the sampler's bits. Naming this module in
`actor_rollout_ref.model.external_lib` makes it the engine of the actor and the reference model."""

import warnings
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from verl.utils import tensordict_utils, torch_functional
from verl.utils.device import get_device_id, get_device_name, get_vendor
from verl.workers.engine import EngineRegistry, FSDPEngineWithLMHead
from verl.workers.engine.fsdp.transformer_impl import detach_tree

from rollout import train
from rollout.errors import RequestError
from rollout.integrations.verl import settings
from rollout.integrations.verl.groups import in_groups, response_starts
from rollout.weights.entry import whole
from rollout.weights.modules import module_entries
from rollout.weights.names import is_choice_bias


class AlignedEngine(FSDPEngineWithLMHead):  # type: ignore[misc]
    """It shards with FSDP2, also where the config has verl's default of FSDP1."""

    def __init__(self, model_config: Any, engine_config: Any, **others: Any) -> None:
        switches = "use_fused_kernels", "use_liger", "enable_activation_offload"
        unsupported = {
            **{f"model.{name}": model_config[name] for name in switches},
            "model.tiled_mlp": model_config.tiled_mlp.get("enabled"),
            "model.mtp": model_config.mtp.enable,
            "ulysses_sequence_parallel_size above 1": (
                engine_config.ulysses_sequence_parallel_size > 1
            ),
            "fsdp_config.qat": engine_config.qat.get("enable"),
        }
        settings.refuse("the aligned engine", unsupported)
        model_config.hf_config._attn_implementation = (
            "sdpa"  # Ours runs, so flash-attn need not be.
        )
        super().__init__(model_config, replace(engine_config, strategy="fsdp2"), **others)
        self._merges = bool(model_config.lora.get("merge"))

    def _build_fsdp_module(self, module: Any) -> Any:
        module, dtype = super()._build_fsdp_module(module), self._autocast_dtype
        name = str(dtype).removeprefix("torch.")
        setattr(self.model_config.hf_config, settings.ALIGNED_DTYPE, name)
        if self._merges:  # `_merged_lora_per_tensor_param` rounds as mixed precision does.
            warnings.filterwarnings("ignore", "mixed precision rounds this LoRA adapter")
        return train.align(module, dtype=dtype, lora="merged" if self._merges else "adapter")

    def _merged_lora_per_tensor_param(self) -> Iterator[tuple[str, Tensor]]:
        """The weights that the forward pass merges. PEFT's merge would round in another order."""

        def read(parameter: Tensor) -> Tensor:
            return whole(parameter.detach().to(get_device_id(), self._autocast_dtype))

        for entry in module_entries(self.module, read):
            dtype = torch.float32 if is_choice_bias(entry.name) else self._autocast_dtype
            yield entry.name, entry.load().to(dtype)
        if self._is_offload_param:
            self.to("cpu", model=True, optimizer=False, grad=False)

    def forward_backward_batch(
        self, data: Any, loss_function: Any, forward_only: bool = False
    ) -> dict[str, Any]:
        run = partial(
            super().forward_backward_batch, loss_function=loss_function, forward_only=forward_only
        )
        return in_groups(run, data, self.get_data_parallel_group())

    def forward_step(
        self, micro_batch: Any, loss_function: Any, forward_only: bool
    ) -> tuple[Tensor, dict[str, Any]]:
        rows = [row.cpu().numpy() for row in micro_batch["input_ids"].unbind()]
        starts = response_starts(micro_batch, [len(row) for row in rows])
        batch = micro_batch.to(get_device_id())
        by_token = self._score(batch, rows, starts) | self._from_logits(batch, loss_function)
        output = {
            name: torch.nested.nested_tensor_from_jagged(values, batch["input_ids"].offsets())
            for name, values in by_token.items()
        }
        loss, metrics = torch.ones((), device=get_device_id()), {}
        if loss_function is not None:
            group = self.get_data_parallel_group()
            loss, metrics = loss_function(model_output=output, data=batch, dp_group=group)
        return loss, {"model_output": detach_tree(output), "loss": loss.item(), "metrics": metrics}

    def _score(self, batch: Any, rows: list[Any], starts: list[int]) -> dict[str, Tensor]:
        """verl keeps a token's logprob at the position before it. A prompt's are left at 0."""
        prompts = [row[:start] for row, start in zip(rows, starts, strict=True)]
        responses = [row[start:] for row, start in zip(rows, starts, strict=True)]
        entropy: Any = _flag(batch, "calculate_entropy")
        scored = train.logprob(
            self.module, prompts, responses, temperature=_temperature(batch), entropy=entropy
        )

        def placed(parts: list[Tensor]) -> Tensor:
            pairs = zip(parts, starts, strict=True)
            return torch.cat([F.pad(part, (start - 1, 1)) for part, start in pairs])

        if entropy:
            return {"log_probs": placed(scored[0]), "entropy": placed(scored[1])}
        return {"log_probs": placed(scored)}

    def _from_logits(self, batch: Any, loss_function: Any) -> dict[str, Tensor]:
        """What verl computes from all the logits takes a pass of its own."""
        wants_top_k = _flag(batch, "distillation_use_topk")
        wants_squares = _flag(batch, "calculate_sum_pi_squared")
        if not (wants_top_k or wants_squares):
            return {}
        ids = batch["input_ids"]
        positions = torch.cat([torch.arange(length) for length in ids.offsets().diff().tolist()])
        logits = self.module(input_ids=ids.values()[None], position_ids=positions[None]).logits
        logits = logits / _temperature(batch)
        found = loss_function(student_logits=logits, data=batch) if wants_top_k else {}
        if wants_squares:
            found["sum_pi_squared"] = torch_functional.calculate_sum_pi_squared_from_logits(logits)
        return {name: values[0] for name, values in found.items()}


def _temperature(batch: Any) -> float:
    values = torch.as_tensor(batch["temperature"], dtype=torch.float64).unique().tolist()
    if len(values) > 1:
        raise RequestError(f"the aligned engine takes one temperature a batch, not {values}")
    return float(values[0])


def _flag(batch: Any, name: str) -> bool:
    return bool(tensordict_utils.get_non_tensor_data(batch, name, False))


# verl prefers an engine for the device's vendor to its own, which is for any vendor.
EngineRegistry.register("language_model", ["fsdp", "fsdp2"], get_device_name(), get_vendor())(
    AlignedEngine
)
