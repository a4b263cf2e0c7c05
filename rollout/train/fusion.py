"""Builds the engine's fused tensors from a trainer's parameters, and splits their gradients."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from rollout.engine.models.layers import Decoder
from rollout.errors import ModelError, WeightError
from rollout.kernels.fp8 import Matrix
from rollout.weights.entry import Reader, as_rows, is_sharded, name_list
from rollout.weights.lora import Lora, module_lora
from rollout.weights.low_rank import joined_factors
from rollout.weights.modules import module_entries
from rollout.weights.peft_settings import applied_adapters, check_live_settings, is_peft_layer
from rollout.weights.spec import WeightSpec
from rollout.weights.store import WeightStore


def check_adapters(model: nn.Module) -> None:
    """A trainer may have only such adapters as the engine can be given."""
    with _as_model_error():
        check_live_settings(model, "merged")


def embedding_table(module: nn.Module, *, merge: bool) -> Tensor:
    """An embedding's weight as the engine gets it, with any adapter merged in."""
    read = partial(_gathered, "model.embed_tokens")
    with _as_model_error():
        if not merge and any(is_peft_layer(m) and applied_adapters(m) for m in module.modules()):
            raise ModelError("only a merged adapter can change model.embed_tokens")
        entries = module_entries(module, read)
    if (names := [each.name for each in entries]) != ["weight"]:
        raise ModelError(f"model.embed_tokens must hold one weight, not {names}")
    return entries[0].load()


def fuse(spec: WeightSpec, parameters: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    """One parameter for each of the spec's parts. It rounds as `Engine.update_weights` does."""
    first, is_one_run = parameters[0], sum(len(part.rows) for part in spec.parts.values()) == 1
    if is_one_run and first.is_contiguous() and first.data_ptr() % 16 == 0 and first.dtype == dtype:
        return first
    whole = first.new_empty(spec.shape, dtype=dtype)
    for part, parameter in zip(spec.parts.values(), parameters, strict=True):
        part.write(whole, as_rows(parameter))
    return whole


def fuse_matrix(spec: WeightSpec, parameters: Sequence[Tensor], dtype: torch.dtype) -> Matrix:
    """As `fuse`, and quantised if the engine keeps it in FP8."""
    if not spec.fp8:
        return fuse(spec, parameters, dtype)
    like = parameters[0]
    store = WeightStore([replace(spec, dtype=dtype)], lambda n, own: like.new_empty(n, dtype=own))
    for name, parameter in zip(spec.parts, parameters, strict=True):
        store.write(name, 0, as_rows(parameter))
    return store.matrix(spec)


def split(spec: WeightSpec, gradient: Tensor) -> list[Tensor]:
    return [part.read(gradient) for part in spec.parts.values()]


class Unfused(NamedTuple):
    """The parameters of one weight. An operation fuses them when it needs them, and again in its
    backward pass, so no copy outlives the layer and FSDP can free what it gathered."""

    parameters: list[Tensor]
    factors: tuple[Tensor, Tensor] | None  # Of an adapter that is not merged.


class ModuleWeights:
    """The engine's weights whose parameters lie in one of transformers' modules."""

    def __init__(self, model: Decoder, name: str) -> None:
        self.name, self._prefix = name, f"{name}."
        self._specs = [each for each in model.specs if each.name.startswith(self._prefix)]
        self._shapes = {n: part.shape for each in self._specs for n, part in each.parts.items()}
        linears = (each.weight for each in model.linears)
        self._adaptable = {n for each in linears for n in each.parts if n in self._shapes}

    def check(self, module: nn.Module) -> None:
        """A module that is not yet materialised is checked when it first runs."""
        if not any(each.is_meta for each in module.parameters()):
            with _as_model_error():
                entries = module_entries(module)
            self._require_shapes({self._prefix + each.name: each.shape for each in entries})

    def bind(
        self, module: nn.Module, like: Tensor, *, merge: bool, read: Reader | None = None
    ) -> dict[str, Unfused]:
        """By each weight's name, the module's parameters as they are now.

        A LoRA adapter is merged in as `Engine.update_weights` merges it, or else kept apart.
        """
        read, prefix = read or partial(_gathered, self.name), self._prefix
        with _as_model_error():
            tensors = {prefix + e.name: e.load() for e in module_entries(module, read, merge=merge)}
            adapted = () if merge else module_lora(module, read).items()
        lora = Lora((prefix + name, factors) for name, factors in adapted)
        if others := lora.keys() - self._adaptable:
            raise ModelError(f"only a merged adapter can change {name_list(others)}")
        self._require_shapes({name: tuple(each.shape) for name, each in tensors.items()})
        if elsewhere := {each.device for each in tensors.values()} - {like.device}:
            raise ModelError(
                f"{self.name} is on {elsewhere.pop()} and its input on {like.device}; "
                "an aligned model runs on one device"
            )
        return {
            s.name: Unfused([tensors[n] for n in s.parts], joined_factors(s, lora, like.dtype))
            for s in self._specs
        }

    def _require_shapes(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        if odd := {name for name, _ in shapes.items() ^ self._shapes.items()}:
            raise ModelError(
                f"an aligned model needs the parameters that its config describes, but these are "
                f"missing, unknown or of another shape: {name_list(odd)}"
            )


def _gathered(owner: str, parameter: Tensor) -> Tensor:
    if is_sharded(parameter):
        raise ModelError(
            f"{owner} holds sharded parameters while it runs; an aligned model "
            "takes fully_shard on whole decoder layers, and no tensor parallelism"
        )
    return parameter


@contextmanager
def _as_model_error() -> Iterator[None]:
    try:
        yield
    except WeightError as error:
        raise ModelError(f"the model cannot be aligned: {error}") from error
