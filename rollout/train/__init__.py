"""The sampler's logprobs, bit for bit, from a transformers model and with gradients."""

from rollout.train.alignment import align, unalign
from rollout.train.scoring import Outputs, forward, logprob

__all__ = ["Outputs", "align", "forward", "logprob", "unalign"]
