"""Random ids and weights that have the same bytes on every host.

torch's generator gives other floats on other CPUs, and NumPy's may change between its releases.
These come from SHAKE-128, through arithmetic that IEEE 754 defines exactly.
"""

import hashlib
import math

import numpy as np
import torch


def portable_ids(key, count, vocab):
    return (_words(key, count) % vocab).tolist()


def portable_weight(name, shape):
    """A norm's lies in [0.5, 1.5). Any other lies around 0, at a scale that suits its depth."""
    uniform = _words(name, math.prod(shape)).reshape(shape) / 2**32
    values = uniform + 0.5 if "norm" in name else (uniform - 0.5) * (5 / math.sqrt(shape[-1]))
    return torch.from_numpy(values.astype(np.float32))


def with_portable_weights(model, key=""):
    """Overwrites every parameter that trains: of a PEFT model, the adapter alone."""
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            parameter.data.copy_(portable_weight(key + name, parameter.shape))
    return model


def _words(key, count):
    return np.frombuffer(hashlib.shake_128(key.encode()).digest(4 * count), "<u4")
