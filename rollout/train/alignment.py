"""Gives one transformers model the engine's arithmetic, and takes it away again."""

import warnings
from collections.abc import Callable
from types import MethodType
from typing import Any, Literal, TypeVar

import torch
from torch import nn

from rollout import checks
from rollout.api import Engine
from rollout.engine.fingerprint import settings_in
from rollout.engine.models.layers import AnyBlock
from rollout.engine.models.registry import build_model, live_config
from rollout.engine.options import has_fp8_weights, resolve_dtype
from rollout.errors import ModelError
from rollout.train import forwards
from rollout.train.arithmetic import Arithmetic
from rollout.train.forwards import MARK, Aligned
from rollout.train.fusion import ModuleWeights, check_adapters
from rollout.weights.modules import headed_model_in

Model = TypeVar("Model", bound=nn.Module)


def align(
    model: Model,
    *,
    like: Engine | str | None = None,
    dtype: str | torch.dtype = "auto",
    weight_dtype: Literal["auto", "fp8"] = "auto",
    kv_dtype: Literal["auto", "fp8"] = "auto",
    vocab_limit: int | None = None,
    lora: Literal["merged", "adapter"] = "merged",
) -> Model:
    """Makes this model's forward pass run on the engine's kernels, with gradients, and returns it.

    Its parameters and their names stay as they are, and other instances are not affected.

    Args:
        model: A transformers causal language model, or a reward or value model, bare or inside DDP,
            FSDP2 or PEFT. Of a multimodal one, only the text model then runs.
        like: An engine or its `fingerprint`, which gives the next four. A pass on another kind of
            device, or with other library versions, is then refused.
        dtype: The engine's. "auto" is bfloat16 on a GPU and float32 on a CPU, as it is there.
        weight_dtype, kv_dtype: The engine's too. Gradients pass straight through the rounding to
            FP8.
        vocab_limit: The engine's too. The logits of ids from this one up are -inf.
        lora: How the engine gets a PEFT model's adapter: "merged" by `update_weights`, or as an
            "adapter" by `load_adapter`. The two round differently.
    """
    resolve_dtype(dtype, torch.device("cpu"))
    checks.choice("lora", lora, ("merged", "adapter"), ModelError)
    settings: dict[str, Any] = {
        "dtype": dtype,
        "weight_dtype": weight_dtype,
        "kv_dtype": kv_dtype,
        "vocab_limit": vocab_limit,
    }
    if (named := like.fingerprint if isinstance(like, Engine) else like) is not None:
        settings = _settings_like(named, settings)
    root, text = aligned_parts(model)
    if any(each.dtype == torch.float8_e4m3fn for each in root.parameters()):
        raise ModelError(
            "the model's parameters are in FP8, and a trainer needs master weights: load it with "
            'FineGrainedFP8Config(dequantize=True), and align it with weight_dtype="fp8"'
        )
    fp8_weights = has_fp8_weights(settings.pop("weight_dtype"), config := live_config(root))
    decoder = build_model(config, fp8_weights=fp8_weights)
    check_adapters(model)
    embedding, last_norm = forwards.embedding_and_norm(text)
    if embedding is None or last_norm is None or not hasattr(text, "layers"):
        raise ModelError(f"a {type(text).__name__} is not the decoder that its config names")
    if (layers := len(text.layers)) != len(decoder.blocks):
        raise ModelError(f"the model has {layers} layers, but its config {len(decoder.blocks)}")

    head_name = decoder.head.name.removesuffix(".weight")
    head, norm = ModuleWeights(decoder, head_name), ModuleWeights(decoder, "model.norm")
    head.check(root.get_submodule(head_name))
    norm.check(last_norm)
    changes: list[tuple[Any, Callable[..., Any], ModuleWeights, AnyBlock | None]] = [
        (root, forwards.value_model if decoder.has_scalar_head else forwards.causal_lm, head, None),
        (text, forwards.decoder, norm, None),
    ]
    if text is not root.model:
        changes.append((root.model, forwards.multimodal, norm, None))
    for index, module in enumerate(text.layers):
        weights = ModuleWeights(decoder, f"model.layers.{index}")
        weights.check(module)
        changes.append((_unwrapped(module), forwards.block, weights, decoder.blocks[index]))
    _warn_of_dropout(root, text)

    arithmetic = Arithmetic(decoder, **settings, merges=lora == "merged", like=named)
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


def aligned_parts(model: object) -> tuple[Any, Any]:
    """The transformers model inside any wrappers, and its text decoder."""
    if (root := headed_model_in(model) if isinstance(model, nn.Module) else None) is None:
        raise ModelError(
            f"a {type(model).__name__} is not a transformers causal language model, or a reward "
            "or value model"
        )
    return root, root.model._modules.get("language_model", root.model)


def _settings_like(named: object, given: dict[str, Any]) -> dict[str, Any]:
    """Those that a fingerprint names. Any that is also given must agree."""
    if not isinstance(named, str):
        raise ModelError(f"like must be an Engine or its fingerprint, not {checks.shown(named)}")
    settings = settings_in(named)
    for name, own in given.items():
        if own not in ("auto", None) and str(own).removeprefix("torch.") != str(settings[name]):
            raise ModelError(f"{name}={own!r} is given, but the engine has {settings[name]!r}")
    return settings


def _unwrapped(layer: nn.Module) -> nn.Module:
    """The layer inside torch's checkpointing and compile wrappers."""
    for name in ("_checkpoint_wrapped_module", "_orig_mod"):
        if (inner := layer._modules.get(name)) is not None:
            return _unwrapped(inner)
    return layer


def _warn_of_dropout(root: Any, text: Any) -> None:
    rates = [each.p for each in (*root.children(), *text.modules()) if isinstance(each, nn.Dropout)]
    rates += [getattr(text.config, n, 0) for n in ("attention_dropout", "router_jitter_noise")]
    if any(rates):
        message = "an aligned model applies no dropout or router jitter, as the sampler has none"
        warnings.warn(message, stacklevel=3)
