"""Where each checkpoint tensor lives inside the engine's own, partly fused, tensors."""

from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor

from rollout.weights.entry import Entry, as_rows
from rollout.weights.names import part_names


class WeightStore:
    """A model declares its weights here, and gets the tensors that its kernels read.

    `targets` maps each of transformers' names to a view of those tensors. `ties` maps a name with
    no storage of its own to the name that it follows. `fused` has the views under the names
    that stand for many targets at once.
    """

    def __init__(self, allocate: Callable[[tuple[int, ...]], Tensor]) -> None:
        self._allocate = allocate
        self.targets: dict[str, Tensor] = {}
        self.ties: dict[str, str] = {}
        self.fused: dict[str, Tensor] = {}
        self._flattened: set[str] = set()

    def view(self, name: str) -> Tensor | None:
        return self.fused.get(name, self.targets.get(self.ties.get(name, name)))

    def shape(self, name: str) -> tuple[int, ...] | None:
        """In which this name's tensor comes, or None if the name is unknown."""
        if (view := self.view(name)) is None:
            return None
        return (len(view) * view.shape[1], view.shape[2]) if name in self._flattened else view.shape

    def covered(self, name: str) -> list[str]:
        """The targets that this name's tensor fills."""
        if name in self.fused:
            return part_names(name, self.fused[name].shape)
        return [self.ties.get(name, name)]

    def entries(self) -> list[Entry]:
        """The targets, in the shapes in which they come."""
        return [
            Entry(name, tuple(self.shape(name) or ()), partial(self.read, name))
            for name in self.targets
        ]

    def read(self, name: str) -> Tensor:
        view = self.view(name)
        assert view is not None
        return view.reshape(self.shape(name) or ())

    def write(self, name: str, first: int, rows: Tensor) -> None:
        view = self.view(name)
        assert view is not None
        if view.ndim < 3 or view.is_contiguous():
            as_rows(view)[first : first + len(rows)].copy_(rows)
            return
        for nth, part in enumerate(view):
            start = nth * len(part) - first
            some = rows[max(start, 0) : max(start + len(part), 0)]
            part[max(-start, 0) :][: len(some)].copy_(some)

    def single(self, name: str, *shape: int) -> Tensor:
        self.targets[name] = self._allocate(shape)
        return self.targets[name]

    def stacked(self, heights: Mapping[str, int], *rest: int) -> Tensor:
        """Several tensors, one below the other."""
        whole = self._allocate((sum(heights.values()), *rest))
        self.targets.update(zip(heights, whole.split(list(heights.values())), strict=True))
        return whole

    def interleaved(self, even: str, odd: str, height: int, *rest: int) -> Tensor:
        """Two tensors of one shape, in alternate rows."""
        whole = self._allocate((2 * height, *rest))
        self.targets.update({even: whole[0::2], odd: whole[1::2]})
        return whole

    def interleaved_halves(self, name: str, height: int, width: int) -> Tensor:
        """The same for the halves of one tensor. Its target is [2, height, width]."""
        whole = self._allocate((2 * height, width))
        self.targets[name] = whole.view(height, 2, width).transpose(0, 1)
        self._flattened.add(name)
        return whole

    def experts(self, name: str, *shape: int) -> Tensor:
        """A tensor that may come whole, or expert by expert."""
        whole = self.fused[name] = self._allocate(shape)
        names = part_names(name, shape)
        self.targets.update(zip(names, whole.view(len(names), -1, shape[2]), strict=True))
        return whole

    def tied(self, name: str, leader: str) -> Tensor:
        self.ties[name] = leader
        return self.targets[leader]

    def wait_for_copies(self) -> None:
        """Waits for this thread's stream, so that its reads and writes of weights are over."""
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()

    @property
    def device(self) -> torch.device:
        return next(iter(self.targets.values())).device

    @property
    def dtype(self) -> torch.dtype:
        return next(iter(self.targets.values())).dtype
