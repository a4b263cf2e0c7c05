"""Gives one transformers model the engine's arithmetic, and takes it away again."""

import warnings
from collections.abc import Callable
from types import MethodType
from typing import Any, Literal, TypeVar

import torch
from torch import nn

from rollout import checks
from rollout.engine.models.layers import Block
from rollout.engine.models.registry import build_model
from rollout.engine.options import is_fp8, resolve_dtype
from rollout.errors import ModelError
from rollout.train import forwards
from rollout.train.arithmetic import Arithmetic
from rollout.train.forwards import MARK, Aligned
from rollout.train.fusion import ModuleWeights, check_adapters

Model = TypeVar("Model", bound=nn.Module)


def align(
    model: Model,
    *,
    dtype: str | torch.dtype = "auto",
    kv_dtype: Literal["auto", "fp8"] = "auto",
    vocab_limit: int | None = None,
    lora: Literal["merged", "adapter"] = "merged",
) -> Model:
    """Makes this model's forward pass run on the engine's kernels, with gradients, and returns it.

    Its parameters and their names stay as they are, and other instances are not affected.

    Args:
        model: A transformers causal language model, bare or inside DDP, FSDP2 or PEFT. Of a
            multimodal one, only the text model then runs.
        dtype: The engine's. "auto" is bfloat16 on a GPU and float32 on a CPU, as it is there.
        kv_dtype: The engine's too. Gradients pass straight through the rounding to FP8.
        vocab_limit: The engine's too. The logits of ids from this one up are -inf.
        lora: How the engine gets a PEFT model's adapter: "merged" by `update_weights`, or as an
            "adapter" by `load_adapter`. The two round differently.
    """
    resolve_dtype(dtype, torch.device("cpu"))
    checks.choice("lora", lora, ("merged", "adapter"), ModelError)
    root = causal_lm_in(model)
    decoder = build_model(root.config)
    check_adapters(model)
    text = root.model._modules.get("language_model", root.model)
    if not all(hasattr(text, name) for name in ("embed_tokens", "layers", "norm")):
        raise ModelError(f"a {type(text).__name__} is not the decoder that its config names")
    if (layers := len(text.layers)) != len(decoder.blocks):
        raise ModelError(f"the model has {layers} layers, but its config {len(decoder.blocks)}")

    head, norm = ModuleWeights(decoder, "lm_head"), ModuleWeights(decoder, "model.norm")
    head.check(root.lm_head)
    norm.check(text.norm)
    changes: list[tuple[Any, Callable[..., Any], ModuleWeights, Block | None]] = [
        (root, forwards.causal_lm, head, None),
        (text, forwards.decoder, norm, None),
    ]
    if text is not root.model:
        changes.append((root.model, forwards.multimodal, norm, None))
    for index, module in enumerate(text.layers):
        weights = ModuleWeights(decoder, f"model.layers.{index}")
        weights.check(module)
        changes.append((_unwrapped(module), forwards.block, weights, decoder.blocks[index]))
    _warn_of_dropout(text)

    arithmetic = Arithmetic(
        decoder, dtype, vocab_limit, fp8=is_fp8(kv_dtype), merges=lora == "merged"
    )
    unalign(root)
    for module, forward, weights, block in changes:
        setattr(module, MARK, Aligned(arithmetic, weights, block, vars(module).get("forward")))
        module.forward = MethodType(torch.compiler.disable(forward), module)
    return model


def unalign(model: Model) -> Model:
    """Gives the model its own forward pass back, and returns it."""
    for module in model.modules():
        if (aligned := vars(module).pop(MARK, None)) is not None:
            vars(module).pop("_original_forward", None)  # Where accelerate keeps what it wrapped.
            vars(module).pop("forward", None)
            if aligned.replaced is not None:
                module.forward = aligned.replaced
    return model


def causal_lm_in(model: object) -> Any:
    for module in model.modules() if isinstance(model, nn.Module) else ():
        has_config = hasattr(getattr(module, "config", None), "model_type")
        if {"model", "lm_head"} <= module._modules.keys() and has_config:
            return module
    raise ModelError(f"a {type(model).__name__} is not a transformers causal language model")


def _unwrapped(layer: nn.Module) -> nn.Module:
    """The layer inside torch's checkpointing and compile wrappers."""
    for name in ("_checkpoint_wrapped_module", "_orig_mod"):
        if (inner := layer._modules.get(name)) is not None:
            return _unwrapped(inner)
    return layer


def _warn_of_dropout(text: Any) -> None:
    rates = [each.p for each in text.modules() if isinstance(each, nn.Dropout)]
    rates += [getattr(text.config, n, 0) for n in ("attention_dropout", "router_jitter_noise")]
    if any(rates):
        message = "an aligned model applies no dropout or router jitter, as the sampler has none"
        warnings.warn(message, stacklevel=3)
