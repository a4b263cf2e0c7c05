"""The tensors of a model's weights, which the kernels read and an update writes."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial

import torch
from torch import Tensor

from rollout.kernels.backend import Backend
from rollout.kernels.fp8 import BLOCK, E4M3, Fp8Weight, Matrix, blocks_in, dequantise
from rollout.kernels.registry import backend_for
from rollout.weights import fp8
from rollout.weights.entry import Entry, row_count
from rollout.weights.names import part_names
from rollout.weights.spec import Part, WeightSpec

Allocate = Callable[[tuple[int, ...], torch.dtype], Tensor]


class WeightStore:
    """`store[spec]` is a weight's tensor. Everything else goes by transformers' names.

    An FP8 weight is two tensors with the same rows: its codes as bytes, and its scales.
    """

    def __init__(self, specs: Sequence[WeightSpec], allocate: Allocate, tp_size: int = 1) -> None:
        self.targets: dict[str, WeightSpec] = {}  # What a whole update writes, expert by expert.
        self.fused: dict[str, list[str]] = {}  # The targets that a tensor of all experts fills.
        self.ties = {spec.name: spec.tied_to for spec in specs if spec.tied_to}
        self._tensors: dict[str, Tensor] = {}
        self._fp8: dict[str, Fp8Weight] = {}
        self._parts: dict[str, tuple[WeightSpec, Part]] = {}
        for spec in specs:
            parts = dict(spec.parts)
            if not spec.by_columns and (names := part_names(spec.name, spec.shape)):
                self.fused[spec.name], parts = names, _equal_parts(spec, names)
            self._parts |= {name: (spec, part) for name, part in {**spec.parts, **parts}.items()}
            if spec.tied_to:
                self._tensors[spec.name] = self._tensors[spec.tied_to]
                continue
            shape = spec.rank_shape(tp_size)
            own = self._tensors[spec.name] = allocate(
                shape, torch.uint8 if spec.fp8 else spec.dtype
            )
            self.targets |= dict.fromkeys(parts, spec)
            if spec.fp8:
                scales = allocate((*shape[:-1], blocks_in(shape[-1])), torch.float32)
                self._fp8[spec.name] = Fp8Weight(own.view(E4M3), scales, fp8.band(spec, tp_size))
        self.device, self.dtype = self[specs[0]].device, specs[0].dtype

    def __getitem__(self, spec: WeightSpec) -> Tensor:
        return self._tensors[spec.name]

    def matrix(self, spec: WeightSpec) -> Matrix:
        """For a weight that may be in FP8."""
        return self._fp8[spec.name] if spec.fp8 else self[spec]

    def shape(self, name: str) -> tuple[int, ...] | None:
        """In which this name's tensor comes, or None if the name is unknown."""
        return self._parts[name][1].shape if name in self._parts else None

    def covered(self, name: str) -> list[str]:
        """The targets that this name's tensor fills."""
        return self.fused.get(name) or [self.ties.get(name, name)]

    def entries(self) -> list[Entry]:
        return [Entry(n, self._parts[n][1].shape, partial(self.read, n)) for n in self.targets]

    def read(self, name: str) -> Tensor:
        """Of an FP8 weight, the values that it stands for."""
        spec, stored = self._parts[name][0], self.read_stored(name, False)
        if not spec.fp8:
            return stored
        return dequantise(stored.view(E4M3), self.read_stored(name, True)).to(spec.dtype)

    def writable_rows(self, name: str, count: int) -> int:
        """How many of a tensor's first rows can be written without the others."""
        spec, part = self._parts[name]
        return count - count % fp8.projection_rows(spec, part) % BLOCK if spec.fp8 else count

    def write(self, name: str, first: int, rows: Tensor) -> None:
        """FP8 weights are rounded to the model's dtype first, as a trainer may have done that."""
        spec, part = self._parts[name]
        if not spec.fp8:
            self.write_stored(name, False, first, rows)
            return
        projection = fp8.projection_rows(spec, part)
        for start, stop in fp8.block_runs(first, first + len(rows), projection, rows.shape[1]):
            some = rows[start - first : stop - first].to(self.device, spec.dtype)
            codes, scales = self._backend.quantise_weight(some)
            self.write_stored(name, False, start, codes.view(torch.uint8))
            self.write_stored(name, True, start, scales)

    def read_stored(self, name: str, scales: bool) -> Tensor:
        tensor, part = self._stored(name, scales)
        return part.read(tensor)

    def write_stored(self, name: str, scales: bool, first: int, rows: Tensor) -> None:
        tensor, part = self._stored(name, scales)
        part.write(tensor, rows, first)

    def wait_for_copies(self) -> None:
        """Waits for this thread's stream, so that its reads and writes of weights are over."""
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()

    @cached_property
    def _backend(self) -> Backend:
        return backend_for(self.device)

    def _stored(self, name: str, scales: bool) -> tuple[Tensor, Part]:
        spec, part = self._parts[name]
        if not scales:
            return self[spec], part
        shape = *part.shape[:-1], blocks_in(part.shape[-1])
        return self._fp8[spec.name].scales, part._replace(shape=shape)


def _equal_parts(spec: WeightSpec, names: list[str]) -> dict[str, Part]:
    height = row_count(spec.shape) // len(names)
    return {
        name: Part((height, spec.shape[2]), [range(nth * height, (nth + 1) * height)])
        for nth, name in enumerate(names)
    }
