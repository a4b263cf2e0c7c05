"""Finds out why a trainer's bits are not an engine's."""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rollout import checks
from rollout.api import Engine
from rollout.engine.fingerprint import differences, settings_in
from rollout.engine.models.layers.block import summed
from rollout.engine.models.registry import build_model, text_config
from rollout.errors import RequestError
from rollout.kernels.tree import PrefixTree
from rollout.results import Rollout
from rollout.train.alignment import aligned_parts
from rollout.train.arithmetic import Arithmetic
from rollout.train.forward_context import as_on_the_engine
from rollout.train.forwards import MARK, embedding_and_norm
from rollout.train.fusion import ModuleWeights
from rollout.train.scoring import logprob, value
from rollout.weights.checksums import checksums
from rollout.weights.entry import name_list, whole
from rollout.weights.modules import module_entries, policy_entries
from rollout.weights.peft_settings import applied_adapters, is_peft_layer
from rollout.weights.update import same_values

_PROBE_TOKENS = 200
_WITHOUT_EFFECT = (
    "_name_or_path", "architectures", "dtype", "_token_id", "tie_word_embeddings", "use_cache",
    "transformers_version", "token_classification_bias",
)  # fmt: skip


def diagnose(
    model: nn.Module,
    engine: Engine,
    rollout: Rollout | None = None,
    *,
    temperature: float = 1.0,
    adapter: str | None = None,
) -> list[str]:
    """Names each setting, weight or layer that keeps the model from the engine's bits.

    The list is empty if they agree. A sharded model needs the call on every rank.

    Args:
        rollout: One that showed a gap, at this `temperature`. By default, random ids are tried.
        adapter: The name under which the engine has the model's LoRA adapter, if it is not merged.
    """
    if not isinstance(engine, Engine) or not isinstance(rollout, Rollout | None):
        given = checks.shown((engine, rollout))
        raise RequestError(f"diagnose takes an Engine and one Rollout or None, not {given}")
    root, text = aligned_parts(model)
    if MARK not in vars(root):
        return ["the model is not aligned: call train.align(model, like=engine)"]
    arithmetic = getattr(root, MARK).arithmetic
    if rollout is None:
        size = min(_PROBE_TOKENS, engine.max_model_len - 1, arithmetic.model.max_positions)
        limit = min(engine.vocab_size, arithmetic.model.vocab_size)
        ids = np.random.default_rng(0).integers(limit, size=size).tolist()
    pair = (ids[:1], ids[1:]) if rollout is None else (rollout.prompt_ids, rollout.token_ids)
    prompts, completions = [pair[0]], [pair[1]]

    outputs: list[Tensor] = []
    with ExitStack() as hooks, torch.no_grad():
        embedding, norm = embedding_and_norm(text)
        for each in (embedding, *text.layers, norm):
            hooks.enter_context(each.register_forward_hook(lambda *call: outputs.append(call[2])))
        if is_scalar := arithmetic.model.has_scalar_head:
            ours = value(model, prompts, completions)[0][0]
        else:
            ours = logprob(model, prompts, completions, temperature=temperature)[0]
        causes = differences(arithmetic.fingerprint(ours.device), engine.fingerprint)
        causes += _adapter_causes(root, arithmetic, adapter)
        causes += _weight_causes(root, arithmetic, engine)
    if causes:
        return causes

    if is_scalar:
        theirs = engine.value(prompts, completions, adapter=adapter)[0].values
    else:
        (score,) = engine.logprob(prompts, completions, temperature=temperature, adapter=adapter)
        theirs = score.logprobs
    inputs = (pair[0] + pair[1])[: outputs[0].shape[1]]
    with torch.no_grad(), as_on_the_engine(ours.device):
        layers = list(_odd_layers(text, arithmetic, engine, inputs, outputs))
    if layers or not np.array_equal(ours.tolist(), theirs, equal_nan=True):
        return [_layer_cause(layers, root, engine, adapter)]
    return (
        [] if rollout is None or rollout.logprobs == theirs else [_rollout_cause(rollout, engine)]
    )


def _adapter_causes(root: Any, arithmetic: Arithmetic, adapter: str | None) -> Iterator[str]:
    if any(is_peft_layer(each) and applied_adapters(each) for each in root.modules()):
        if arithmetic.merges and adapter is not None:
            yield 'the model merges its adapter and the engine does not: align with lora="adapter"'
        elif not arithmetic.merges and adapter is None:
            yield 'the model has lora="adapter", so sample with adapter=, and pass that here too'
    elif adapter is not None:
        yield f"the engine applies the adapter {adapter!r}, and the model has no active one"


def _weight_causes(root: Any, arithmetic: Arithmetic, engine: Engine) -> Iterator[str]:
    entries = policy_entries(root, merge=arithmetic.merges)
    settings, tensors = settings_in(engine.fingerprint), ((e.name, e.load()) for e in entries)
    dtype, weight_dtype = getattr(torch, settings["dtype"]), settings["weight_dtype"]
    both = checksums(tensors, dtype, weight_dtype=weight_dtype), engine.checksums()
    for digests in () if arithmetic.model.has_scalar_head else both:
        digests.setdefault("lm_head.weight", digests["model.embed_tokens.weight"])  # If it is tied.
    if names := {name for name, _ in both[0].items() ^ both[1].items()}:
        yield (
            f"{len(names)} of the engine's {len(both[1])} weights, at version {engine.version}, "
            f"are not the model's: {name_list(names)}; call engine.update_weights(model)"
        )


def _odd_layers(
    text: Any, arithmetic: Arithmetic, engine: Engine, ids: list[int], outputs: list[Tensor]
) -> Iterator[str]:
    """Those whose output was not what the engine's layer makes of the same input. It is computed
    here, by the engine's config and with no hook, as the weights are known to be equal."""
    device, merge = outputs[0].device, arithmetic.merges
    settings, dtype = settings_in(engine.fingerprint), arithmetic.dtype(device)
    decoder = build_model(engine._config, fp8_weights=settings.pop("weight_dtype") == "fp8")
    like = Arithmetic(decoder, **settings, merges=merge)
    context = like.context(PrefixTree.packed(np.array([len(ids)])), device)

    def read(parameter: Tensor) -> Tensor:
        return whole(parameter).to(device)

    embedding, norm = embedding_and_norm(text)
    embedded, *outputs = (each.to(dtype) for each in outputs)
    if not same_values(embedded[0], module_entries(embedding, read)[0].load()[ids]):
        yield "model.embed_tokens"
    inputs = decoder.scaled_embeddings(embedded[0]), *outputs
    for index, module in enumerate((*text.layers, norm)):
        name = "model.norm" if module is norm else f"model.layers.{index}"
        x = inputs[index]
        own = context(ModuleWeights(decoder, name).bind(module, x, merge=merge, read=read))
        if module is norm:
            expected = own.add_rms_norm(x, None, decoder.norm)[0]
        else:
            expected = summed(*decoder.blocks[index](x, None, own))
        if not same_values(outputs[index], expected):
            yield name


def _layer_cause(layers: list[str], root: Any, engine: Engine, adapter: str | None) -> str:
    ours, theirs = text_config(root.config).to_dict(), engine._config.to_dict()
    settings = [
        f"{name} is {ours.get(name)!r} in the model and {theirs.get(name)!r} in the engine"
        for name in sorted(ours.keys() | theirs.keys())
        if ours.get(name) != theirs.get(name) and not name.endswith(_WITHOUT_EFFECT)
    ]
    if layers:
        more = f", as do {len(layers) - 1} later layers" * (len(layers) > 1)
        why = "; ".join(settings) or "a hook or a wrapper changes its input, weights or output"
        return f"{layers[0]} computes otherwise than the engine's{more}: {why}"
    if adapter is not None and not settings:
        return f"the engine's adapter {adapter!r} is not the model's: call engine.load_adapter"
    why = "; ".join(settings) or "look for a hook on the head, and run `rollout check --trainer`"
    return f"the settings, weights and layers agree, but the head's results differ: {why}"


def _rollout_cause(rollout: Rollout, engine: Engine) -> str:
    if versions := sorted(set(rollout.versions) - {engine.version}):
        return f"version {versions[0]} drew the rollout, and the weights are now {engine.version}"
    return (
        "the model has the engine's bits, but the rollout was drawn with another temperature, "
        "logprob_mode or adapter"
    )
