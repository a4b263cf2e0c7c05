"""The answers that a sender reads. Its requests are the methods of `Session`."""

from typing import TypedDict

import torch

PROTOCOL = 1


class HelloAnswer(TypedDict):
    dtype: torch.dtype
    ties: dict[str, str]


class BeginAnswer(TypedDict):
    version: int
