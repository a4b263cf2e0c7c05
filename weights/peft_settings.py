"""The PEFT settings that are implemented. An adapter that sets any other is refused by name."""

from collections.abc import Mapping
from typing import Any, Literal

from torch import nn

from rollout.errors import WeightError

Use = Literal["adapter", "merged", "merged from a folder"]

# With any value of these, an adapter adds `scale * B @ A` to some weights and does nothing else.
_PLAIN = frozenset({
    "alpha_pattern", "astra_config", "auto_mapping", "base_model_name_or_path", "corda_config",
    "ensure_weight_tying", "eva_config", "exclude_modules", "inference_mode", "layers_pattern",
    "layers_to_transform", "loftq_config", "lora_alpha", "lora_dropout", "lora_ga_config",
    "megatron_config", "megatron_core", "peft_version", "qalora_group_size", "r", "rank_pattern",
    "revision", "runtime_config", "target_modules", "target_modules_to_tie", "task_type",
    "use_rslora",
})  # fmt: skip
_PLAIN_VALUES: Mapping[str, tuple[object, ...]] = {
    "bias": ("none",),
    # The others, such as PiSSA, take the adapter's first value out of the base weights.
    "init_lora_weights": (True, "eva", "gaussian", "mica", "nora", "orthogonal"),
    "peft_type": ("lora",),
}
# These change more than two factors can hold, but the merged weights show all of it.
_MERGED = frozenset({
    "bias", "fan_in_fan_out", "init_lora_weights", "modules_to_save", "modules_to_tie",
    "target_parameters", "trainable_token_indices", "use_qalora",
})  # fmt: skip
# No set of plain weights computes what these do, so no advice to merge is given for them.
_NEVER_MERGED = frozenset(
    {"alora_invocation_tokens", "arrow_config", "layer_replication", "num_virtual_tokens"}
)

HOW_TO_MERGE = (
    "to have it merged, build the Engine from the PEFT model and pass that to update_weights"
)


def check_settings(settings: Mapping[str, Any], use: Use) -> None:
    """`settings` is as adapter_config.json has it. A false or empty value counts as not set."""
    beyond_plain = {
        name: value for name, value in settings.items() if value and not _is_plain(name, value)
    }
    if not settings.get("peft_type") or "peft_type" in beyond_plain:
        kind = str(settings.get("peft_type")).removeprefix("PeftType.")
        refused = [f"peft_type={kind!r}"]
    else:
        allowed = frozenset() if use == "adapter" else _MERGED
        if use == "merged from a folder":  # A folder lacks the base weights as the init left them.
            allowed -= {"init_lora_weights"}
        refused = [
            f"{name}={value!r}" if isinstance(value, str) else name
            for name, value in beyond_plain.items()
            if name not in allowed
        ]
    if not refused:
        return
    problem = f"the adapter sets {', '.join(refused)}"
    if beyond_plain.keys() & _NEVER_MERGED:
        raise WeightError(f"{problem}, which is not supported")
    if beyond_plain and beyond_plain.keys() <= _MERGED:
        raise WeightError(f"{problem}, which changes more than LoRA's factors; {HOW_TO_MERGE}")
    raise WeightError(
        f"{problem}, and only plain LoRA is implemented, not DoRA or any other kind; if PEFT can "
        "merge it, call merge_adapter() on the PEFT model before update_weights reads it, and "
        "unmerge_adapter() after"
    )


def check_live_settings(model: nn.Module, use: Use) -> None:
    """Where adapters are merged, one that is idle, or that PEFT has merged, may be of any kind."""
    found = (getattr(each, "peft_config", None) for each in model.modules())
    configs = next((each for each in found if isinstance(each, dict)), {})
    for name, config in configs.items():
        # A later PEFT may add a setting whose default is not false.
        changed = {k: v for k, v in vars(config).items() if v != getattr(type(config), k, None)}
        try:
            check_settings(changed | {"peft_type": config.peft_type}, use)
        except WeightError:
            if use == "adapter" or config.is_prompt_learning or _is_applied(model, name):
                raise


def is_peft_layer(module: nn.Module) -> bool:
    return "base_layer" in module._modules and hasattr(module, "merged_adapters")


def applied_adapters(layer: Any) -> list[str]:
    """The adapters that a PEFT layer's forward pass applies on top of its base layer."""
    if layer.merged or layer.disable_adapters:
        return []
    stores = [getattr(layer, name, ()) for name in layer.adapter_layer_names]
    return [name for name in layer.active_adapters if any(name in each for each in stores)]


def _is_applied(model: nn.Module, adapter: str) -> bool:
    return any(adapter in applied_adapters(each) for each in filter(is_peft_layer, model.modules()))


def _is_plain(name: str, value: object) -> bool:
    value = value.lower() if isinstance(value, str) else value
    return name in _PLAIN or value in _PLAIN_VALUES.get(name, ())
