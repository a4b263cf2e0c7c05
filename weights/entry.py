"""One named tensor of a weight source, described before it is read."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from rollout.errors import WeightError
from rollout.weights.names import is_mxfp4, is_used, plain_name

Reader = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Entry:
    name: str
    shape: tuple[int, ...]
    load: Callable[[], Tensor]
    collective: bool = False  # Every rank must call `load`, in the same order.
    is_fp8: bool = False  # If so, its scales may be another entry.


def tensor_entry(name: object, tensor: object, read: Reader | None = None) -> Entry:
    if not isinstance(name, str) or not isinstance(tensor, Tensor):
        kinds = f"({type(name).__name__}, {type(tensor).__name__})"
        raise WeightError(f"weights are (name, tensor) pairs, but {name!r} came as {kinds}")
    is_dense_float = tensor.is_floating_point() and tensor.layout == torch.strided
    if is_mxfp4(name):
        if tensor.dtype != torch.uint8:
            raise WeightError(f"{name} is {tensor.dtype}; MXFP4 comes as torch.uint8")
    elif not is_dense_float and is_used(plain_name(name)):
        raise WeightError(f"{name} is {tensor.dtype}, {tensor.layout}; weights are dense floats")
    if tensor.is_meta or is_lazy(tensor):
        raise WeightError(f"{name} is lazy or on the meta device, so it has no values to copy")
    load, is_fp8 = partial(read or whole, tensor), tensor.dtype == torch.float8_e4m3fn
    return Entry(plain_name(name), tuple(tensor.shape), load, is_sharded(tensor), is_fp8)


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "full_tensor")  # A DTensor. Importing that class takes a second.


def whole(tensor: Tensor) -> Tensor:
    """The tensor's values, gathered from all ranks if it is sharded."""
    tensor = tensor.detach()
    gather = getattr(tensor, "full_tensor", None)
    return tensor if gather is None else gather()


def row_count(shape: tuple[int, ...]) -> int:
    """A tensor is written, and sent, by rows. A stack of experts has the rows of all of them."""
    return shape[0] * shape[1] if len(shape) == 3 else shape[0]


def as_rows(tensor: Tensor) -> Tensor:
    return tensor.flatten(0, 1) if tensor.ndim == 3 else tensor


def name_list(names: Iterable[str], most: int = 8) -> str:
    names = sorted(names)
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if names[most:] else "")
