"""The sampler's logprobs, bit for bit, from a transformers model and with gradients."""

from rollout.train.alignment import align, unalign
from rollout.train.diagnosis import diagnose
from rollout.train.draft_head import DraftHead
from rollout.train.scoring import Outputs, forward, logprob, value

__all__ = ["DraftHead", "Outputs", "align", "diagnose", "forward", "logprob", "unalign", "value"]
