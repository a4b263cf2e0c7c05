"""Builds the engine's fused tensors from a trainer's parameters, and splits their gradients."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rollout.engine.models.layers import replaced
from rollout.errors import ModelError, WeightError
from rollout.weights.entry import is_sharded, name_list
from rollout.weights.lora import Lora, module_lora
from rollout.weights.low_rank import joined_factors, rows_of
from rollout.weights.modules import module_entries
from rollout.weights.peft_settings import applied_adapters, check_live_settings, is_peft_layer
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


class Place(NamedTuple):
    """Where a parameter lies in a fused tensor, as `as_strided` takes it."""

    size: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    shape: tuple[int, ...]  # The parameter's own.


@dataclass(frozen=True)
class Fusion:
    shape: tuple[int, ...]
    places: Mapping[str, Place]  # By the parameter's name within its module.

    def join(self, parts: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
        """Rounds as `Engine.update_weights` does."""
        first = parts[0]
        is_whole = [each.size for each in self.places.values()] == [self.shape]
        if (
            is_whole
            and first.is_contiguous()
            and first.data_ptr() % 16 == 0
            and first.dtype == dtype
        ):
            return first
        whole = first.new_empty(self.shape, dtype=dtype)
        for view, part in zip(self._views(whole), parts, strict=True):
            view.copy_(part.reshape(view.shape))
        return whole

    def factors(self, lora: Lora, dtype: torch.dtype) -> tuple[Tensor, Tensor] | None:
        """An adapter's (down, up) for this tensor, as `Engine.load_adapter` joins them."""
        parts = [
            (rows_of(place.size, place.stride, place.offset), factors)
            for name, place in self.places.items()
            for factors in lora.get(name, ())
        ]
        return joined_factors(parts, self.shape[0], dtype) if parts else None

    def split(self, whole: Tensor) -> list[Tensor]:
        pairs = zip(self._views(whole), self.places.values(), strict=True)
        return [view.reshape(place.shape) for view, place in pairs]

    def _views(self, whole: Tensor) -> list[Tensor]:
        start, places = int(whole.storage_offset()), self.places.values()
        return [whole.as_strided(each.size, each.stride, start + each.offset) for each in places]


class Weight(NamedTuple):
    """Stands where a layer expects a tensor. An operation joins the parts when it needs them, and
    again in its backward pass, so no copy outlives the layer and FSDP can free what it gathered."""

    fusion: Fusion
    parts: tuple[Tensor, ...]
    factors: tuple[Tensor, Tensor] | None  # Of an adapter that is not merged.


@dataclass(frozen=True)
class Outline:
    """One of the engine's layers, with a `Fusion` in place of each tensor."""

    prefix: str
    layer: Any
    shapes: Mapping[str, tuple[int, ...]]

    @classmethod
    def of(cls, layer: Any, layout: WeightStore, prefix: str) -> "Outline":
        """`layer` holds `layout`'s tensors, and their names start with `prefix`."""
        names = [n for n in (*layout.targets, *layout.ties, *layout.fused) if n.startswith(prefix)]
        parts = {part for name in names if name in layout.fused for part in layout.covered(name)}
        own = {name.removeprefix(prefix): name for name in names if name not in parts}
        views: dict[str, Any] = {name: layout.view(full) for name, full in own.items()}
        shapes = {name: tuple(layout.shape(full) or ()) for name, full in own.items()}

        def fusion(whole: Tensor) -> Fusion:
            places = {
                name: Place(
                    tuple(view.shape), view.stride(), int(view.storage_offset()), shapes[name]
                )
                for name, view in views.items()
                if view is whole or view._base is whole
            }
            return Fusion(tuple(whole.shape), places)

        return cls(prefix, replaced(layer, Tensor, fusion), shapes)

    @cached_property
    def adaptable(self) -> set[str]:
        linears = getattr(self.layer, "linears", ())
        return {name for each in linears for name in each.weight.places}

    def check(self, module: nn.Module) -> None:
        """A module that is not yet materialised is checked when it first runs."""
        if not any(each.is_meta for each in module.parameters()):
            with _as_model_error():
                self._require_shapes({each.name: each.shape for each in module_entries(module)})

    def bind(self, module: nn.Module, like: Tensor, *, merge: bool) -> Any:
        """The layer with a `Weight` for each tensor, from the module's parameters as they are now.

        A LoRA adapter is merged in as `Engine.update_weights` merges it, or else kept apart.
        """
        read, device = partial(_gathered, self.prefix[:-1]), like.device
        with _as_model_error():
            tensors = {each.name: each.load() for each in module_entries(module, read, merge=merge)}
            lora = Lora() if merge else module_lora(module, read)
        if others := lora.keys() - self.adaptable:
            raise ModelError(
                f"only a merged adapter can change {name_list(self.prefix + n for n in others)}"
            )
        self._require_shapes({name: tuple(each.shape) for name, each in tensors.items()})
        if elsewhere := {each.device for each in tensors.values()} - {device}:
            raise ModelError(
                f"{self.prefix[:-1]} is on {elsewhere.pop()} and its input on {device}; "
                "an aligned model runs on one device"
            )

        def weight(fusion: Fusion) -> Weight:
            parts = tuple(tensors[name] for name in fusion.places)
            return Weight(fusion, parts, fusion.factors(lora, like.dtype))

        return replaced(self.layer, Fusion, weight)

    def _require_shapes(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        if odd := {self.prefix + name for name, _ in shapes.items() ^ self.shapes.items()}:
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
