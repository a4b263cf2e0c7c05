"""The tensors of a model's weights, which the kernels read and an update writes."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from rollout.weights.entry import Entry, row_count
from rollout.weights.names import part_names
from rollout.weights.spec import Part, WeightSpec

Allocate = Callable[[tuple[int, ...], torch.dtype], Tensor]


class WeightStore:
    """`store[spec]` is a weight's tensor. Everything else goes by transformers' names."""

    def __init__(self, specs: Sequence[WeightSpec], allocate: Allocate, tp_size: int = 1) -> None:
        self.targets: dict[str, WeightSpec] = {}  # What a whole update writes, expert by expert.
        self.fused: dict[str, list[str]] = {}  # The targets that a tensor of all experts fills.
        self.ties = {spec.name: spec.tied_to for spec in specs if spec.tied_to}
        self._tensors: dict[str, Tensor] = {}
        self._parts: dict[str, tuple[WeightSpec, Part]] = {}
        for spec in specs:
            parts = dict(spec.parts)
            if names := part_names(spec.name, spec.shape):
                self.fused[spec.name], parts = names, _equal_parts(spec, names)
            self._parts |= {name: (spec, part) for name, part in {**spec.parts, **parts}.items()}
            if spec.tied_to:
                self._tensors[spec.name] = self._tensors[spec.tied_to]
            else:
                self._tensors[spec.name] = allocate(spec.rank_shape(tp_size), spec.dtype)
                self.targets |= dict.fromkeys(parts, spec)
        self.device, self.dtype = self[specs[0]].device, specs[0].dtype

    def __getitem__(self, spec: WeightSpec) -> Tensor:
        return self._tensors[spec.name]

    def shape(self, name: str) -> tuple[int, ...] | None:
        """In which this name's tensor comes, or None if the name is unknown."""
        return self._parts[name][1].shape if name in self._parts else None

    def covered(self, name: str) -> list[str]:
        """The targets that this name's tensor fills."""
        return self.fused.get(name) or [self.ties.get(name, name)]

    def entries(self) -> list[Entry]:
        return [Entry(n, self._parts[n][1].shape, partial(self.read, n)) for n in self.targets]

    def read(self, name: str) -> Tensor:
        spec, part = self._parts[name]
        return part.read(self[spec])

    def write(self, name: str, first: int, rows: Tensor) -> None:
        spec, part = self._parts[name]
        part.write(self[spec], rows, first)

    def wait_for_copies(self) -> None:
        """Waits for this thread's stream, so that its reads and writes of weights are over."""
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()


def _equal_parts(spec: WeightSpec, names: list[str]) -> dict[str, Part]:
    height = row_count(spec.shape) // len(names)
    return {
        name: Part((height, spec.shape[2]), [range(nth * height, (nth + 1) * height)])
        for nth, name in enumerate(names)
    }
