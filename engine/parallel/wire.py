"""Messages between ranks as bytes: JSON, and after it the contents of the arrays that it names."""

import json
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

_KIND = "\0"  # No field has this name.


class Wire:
    def __init__(self, classes: Iterable[type]) -> None:
        """Only objects of these classes can travel. A tuple arrives as a list."""
        self._classes = {each.__name__: partial(_instance, each) for each in classes}

    def encode(self, message: object) -> bytes:
        blobs: list[bytes] = []

        def plain(value: Any) -> dict[str, object]:
            if isinstance(value, np.ndarray):
                blobs.append(value.tobytes())
                return {_KIND: "array", "dtype": value.dtype.str, "shape": value.shape}
            if isinstance(value, Tensor):
                data = value.contiguous().view(torch.uint8).numpy()
                return {_KIND: "tensor", "data": data, "dtype": value.dtype}
            if isinstance(value, torch.dtype | torch.device):
                return {_KIND: type(value).__name__, "name": str(value).removeprefix("torch.")}
            return {_KIND: type(value).__name__, **vars(value)}

        return b"".join((json.dumps(message, default=plain).encode(), b"\n", *blobs))

    def decode(self, data: bytearray) -> Any:
        at = data.index(b"\n") + 1

        def array(dtype: str, shape: list[int]) -> Any:
            nonlocal at
            values = np.ndarray(shape, dtype, data, at).copy()
            at += values.nbytes
            return values

        makers: dict[str, Callable[..., object]] = {
            "array": array,
            "tensor": lambda data, dtype: torch.from_numpy(data).view(dtype),
            "dtype": lambda name: getattr(torch, name),
            "device": lambda name: torch.device(name),
            **self._classes,
        }

        def rich(items: dict[str, Any]) -> object:
            return makers[items.pop(_KIND)](**items) if _KIND in items else items

        return json.loads(data[:at], object_hook=rich)


def _instance(kind: type, /, **attributes: object) -> object:
    made: object = object.__new__(kind)
    made.__dict__.update(attributes)
    return made
