"""The keywords that an aligned forward pass honours. Any other is refused by name."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from rollout.errors import RequestError
from rollout.kernels.layout import unroll
from rollout.weights.peft_settings import is_peft_layer

_CACHE = {"past_key_values", "cache", "use_cache"}
_BOUNDARIES = ("cu_seq_lens_q", "cu_seq_lens_k", "seq_idx")
# None of these changes what transformers' own decoders compute.
_WITHOUT_EFFECT = {
    "is_causal", "max_length_q", "max_length_k", "num_items_in_batch", "shift_labels",
    "token_type_ids", "mm_token_type_ids",
}  # fmt: skip


def check_arguments(decoder: nn.Module, options: Mapping[str, Any]) -> None:
    """A keyword that is None or False is ignored."""
    given = {name for name, value in options.items() if value is not None and value is not False}
    if given & _CACHE:
        raise RequestError(
            "an aligned model keeps no KV cache: generate with the Engine, or call train.unalign"
        )
    refused = sorted(given.difference(_BOUNDARIES, _WITHOUT_EFFECT))
    refused += ["is_causal=False"] * (options.get("is_causal") is False)
    refused += ["adapter_names"] * _has_adapter_names(decoder)
    if refused:
        raise RequestError(
            f"an aligned model does not take {', '.join(refused)}; score with train.logprob, "
            "or call train.unalign first"
        )


def check_boundaries(options: Mapping[str, Any], lengths: NDArray[np.int64]) -> None:
    """A packing collator's `cu_seq_lens` and `seq_idx` must agree with `position_ids`."""
    for name in _BOUNDARIES:
        if (given := options.get(name)) is not None:
            found = unroll(lengths)[0] if name == "seq_idx" else np.append(0, np.cumsum(lengths))
            if torch.as_tensor(given).flatten().tolist() != found.tolist():
                raise RequestError(
                    f"{name} divides the batch otherwise than position_ids do; an aligned model "
                    "needs position_ids that start at 0 in each sequence"
                )


def _has_adapter_names(decoder: nn.Module) -> bool:
    """PEFT turns this keyword into a hook on each of its layers, which are never called here."""
    layer = next(filter(is_peft_layer, decoder.modules()), None)
    hooks = () if layer is None else layer._forward_pre_hooks.values()
    return any("adapter_names" in getattr(hook, "keywords", ()) for hook in hooks)
