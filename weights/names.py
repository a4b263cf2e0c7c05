"""The names under which a tensor may come, as data."""

import re
from collections.abc import Iterable

_WRAPPERS = {"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "base_layer"}
_PREFIXES = ("module.", "base_model.model.", "pretrained_model.")

# A multimodal model's names become its text model's, and other families' become Qwen's.
_RENAMES = tuple(
    (re.compile(old), new)
    for old, new in {
        r"^(model\.)?language_model\.(model\.)?(?!lm_head\.)": "model.",
        r"^language_model\.(?=lm_head\.)": "",
        r"^backbone\.": "model.",
        r"^model\.embeddings\b": "model.embed_tokens",
        r"^model\.norm_f\b": "model.norm",
        r"\bblock_sparse_moe\.": "mlp.",
        r"\bmlp\.router(\.layer)?\.(?=(weight|bias)$)": "mlp.gate.",
        r"\bmlp\.input_linear\.weight$": "mlp.experts.gate_up_proj",
        r"\bmlp\.output_linear\.weight$": "mlp.experts.down_proj",
        r"(?<=\d\.)w1(?=\.weight$)": "gate_proj",
        r"(?<=\d\.)w3(?=\.weight$)": "up_proj",
        r"(?<=\d\.)w2(?=\.weight$)": "down_proj",
    }.items()
)
# Other modalities, a draft head's layers and tables of ids, value heads, and RoPE's frequencies.
_UNUSED = re.compile(
    r"^(model\.)?(visual|vision_tower|multi_modal_projector|mtp|v_head|value_head)\."
    r"|^(model\.)?(audio_tower|embed_audio|embed_vision|vision_embedder)\."
    r"|rotary_emb\.inv_freq$|^(d2t|t2d)$"
)
_FUSED = {
    "gate_up_proj": ("gate_proj", "up_proj"),
    "up_proj": ("up_proj",),
    "down_proj": ("down_proj",),
}


def plain_name(name: str) -> str:
    """Takes out what DDP, FSDP, checkpointing, compile, PEFT and TRL add, and renames."""
    name = ".".join(part for part in name.split(".") if part not in _WRAPPERS)
    while prefix := next((each for each in _PREFIXES if name.startswith(each)), None):
        name = name.removeprefix(prefix)
    for pattern, new in _RENAMES:
        name = pattern.sub(new, name)
    return name


def is_used(name: str) -> bool:
    """Whether the text model reads the tensor of this plain name."""
    return not _UNUSED.search(name)


def is_mxfp4(name: str) -> bool:
    """Whether it is one of the two tensors of bytes that stand for a stack of experts."""
    return name.endswith(("_proj_blocks", "_proj_scales"))


def is_stored_buffer(name: str) -> bool:
    """Whether a module's buffer is a weight all the same."""
    return is_choice_bias(name) or name == "layer_scalar"


def is_choice_bias(name: str) -> bool:
    """A router's. It stays float32 in any engine, as its values may be large and close together."""
    return name.endswith("e_score_correction_bias")


def prediction_layers(names: Iterable[str]) -> tuple[str, ...]:
    """The prefixes of the layers for multi-token prediction that follow a model's own."""
    ending = "eh_proj.weight"
    return tuple(name.removesuffix(ending) for name in names if name.endswith(f".{ending}"))


def part_names(name: str, shape: tuple[int, ...]) -> list[str]:
    """For a tensor of all experts, the names of its equal parts from the top down. Else none."""
    owner, _, kind = name.rpartition(".")
    if len(shape) != 3 or not owner.endswith("experts") or kind not in _FUSED:
        return []
    return [f"{owner}.{nth}.{part}.weight" for nth in range(shape[0]) for part in _FUSED[kind]]
