"""Draft heads: one layer, which from the policy's state at a token and the token after it guesses
the one after that. For a longer draft it goes on from its own state and its own guess."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from rollout import checks
from rollout.engine.models.families import qwen3, qwen3_5
from rollout.engine.models.layers import (
    Attention,
    Block,
    ForwardContext,
    GatedMLP,
    Linear,
    RMSNorm,
)
from rollout.engine.models.layers.decoder import FINAL, Stack
from rollout.engine.models.scope import Scope
from rollout.engine.models.settings import require_unset
from rollout.errors import ModelError
from rollout.weights.spec import Section, WeightSpec

MTP, OWN = "mtp", "rollout_draft_head"
"""As the `model_type` of a head's settings: the policy's own MTP layer, and `train.DraftHead`'s."""

_WITH_MTP = ("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next")


class Head(Stack, ABC):
    taps: tuple[int, ...]  # The policy's states that it reads, as `Decoder` numbers them.
    # Without these it uses the policy's embedding and output layer.
    embedding: WeightSpec | None = None
    output: WeightSpec | None = None
    id_offsets: WeightSpec | None = None  # From each row of `output` to its token's id.
    output_norm: RMSNorm | None = None  # Between its state and the output layer.

    def __init__(self, scope: Scope, block: Block, policy: Any) -> None:
        super().__init__(scope, [block])
        self.block = block
        self.policy_width, self.policy_vocab = policy.hidden_size, policy.vocab_size
        self.policy_cap: float | None = getattr(policy, "final_logit_softcapping", None)

    def project(self, tapped: Tensor, context: ForwardContext) -> Tensor:
        """From the policy's states, side by side, to a state of its own."""
        return tapped

    @abstractmethod
    def __call__(self, embeddings: Tensor, state: Tensor, context: ForwardContext) -> Tensor: ...


class MultiTokenHead(Head):
    taps = (FINAL,)

    def __init__(
        self, scope: Scope, block: Callable[[Scope], Block], policy: Any, offset: float
    ) -> None:
        hidden, names = scope.config.hidden_size, ("pre_fc_norm_embedding", "pre_fc_norm_hidden")
        self.input_norms = [RMSNorm(scope / name, offset=offset) for name in names]
        self.join = Linear(scope, "fc", 2 * hidden, [Section(hidden)], False)
        self.norm = RMSNorm(scope / "norm", offset=offset)
        super().__init__(scope, block(scope / "layers.0"), policy)

    def __call__(self, embeddings: Tensor, state: Tensor, context: ForwardContext) -> Tensor:
        pairs = zip((embeddings, state), self.input_norms, strict=True)
        both = torch.cat([context.add_rms_norm(x, None, norm)[0] for x, norm in pairs], 1)
        x, residual = self.block(context.linear(both, self.join), None, context)
        return context.add_rms_norm(x, residual, self.norm)[0]


class Eagle3Head(Head):
    """Its attention reads the embedding beside the state, and it has a small vocabulary."""

    def __init__(self, scope: Scope, policy: Any) -> None:
        config, layer, layers = scope.config, scope / "layers.0", policy.num_hidden_layers
        require_unset(config, "norm_before_fc", "fc_norm", "sliding_window", "mlp_bias")
        hidden, settings = config.hidden_size, config.to_dict()
        taps = settings.get("eagle_aux_hidden_state_layer_ids") or (2, layers // 2, layers - 3)
        self.taps = tuple(sorted(checks.integer("a layer id", n, 0, ModelError) for n in taps))
        if self.taps[-1] > layers:
            raise ModelError(f"it reads layer {self.taps[-1]}, and the policy has {layers}")
        self._norms_residual = bool(settings.get("norm_before_residual"))
        self.join = Linear(scope, "fc", len(taps) * policy.hidden_size, [Section(hidden)], False)
        self.state_norm, self.norm = RMSNorm(layer / "hidden_norm"), RMSNorm(scope / "norm")
        self.output_norm = None if settings.get("norm_output") else self.norm
        vocab = settings.get("draft_vocab_size") or config.vocab_size
        self.output = scope.weight("lm_head.weight", vocab, hidden)
        self.id_offsets = scope.weight("d2t", vocab, dtype=torch.int64)
        if config.has_embedding:
            self.embedding = scope.weight("embed_tokens.weight", config.vocab_size, hidden)
            if config.vocab_size < policy.vocab_size:
                raise ModelError(
                    f"it has {config.vocab_size} ids, and the policy {policy.vocab_size}"
                )
        qk_norm = RMSNorm if config.model_type == "qwen3" else None
        attention = Attention(
            layer / "self_attn", 0, bias=config.attention_bias, qk_norm=qk_norm, inputs=2 * hidden
        )
        norms = RMSNorm(layer / "input_layernorm"), RMSNorm(layer / "post_attention_layernorm")
        self._embedding_norm, self._mlp_norm = norms
        super().__init__(
            scope, Block(norms[0], attention, norms[1], GatedMLP(layer / "mlp")), policy
        )

    def project(self, tapped: Tensor, context: ForwardContext) -> Tensor:
        return context.linear(tapped, self.join)

    def __call__(self, embeddings: Tensor, state: Tensor, context: ForwardContext) -> Tensor:
        block, normed = self.block, context.add_rms_norm(state, None, self.state_norm)[0]
        both = torch.cat(
            (context.add_rms_norm(embeddings, None, self._embedding_norm)[0], normed), 1
        )
        residual = normed if self._norms_residual else state
        x, residual = context.add_rms_norm(block.attention(both, context), residual, self._mlp_norm)
        if self.output_norm is None:
            return context.add_rms_norm(block.mlp(x, context), residual, self.norm)[0]
        return block.mlp(x, context) + residual


def is_head(settings: Mapping[str, Any]) -> bool:
    """By the contents of a config.json."""
    names = f"{settings.get('architectures')} {settings.get('speculators_model_type')}".lower()
    is_eagle3 = "eagle3" in names or "draft_vocab_size" in settings
    return is_eagle3 or settings.get("model_type") in (MTP, OWN)


def own_settings(policy: Any) -> dict[str, Any]:
    """For a new head. Four query heads to a KV head let four tokens share one read of the KV."""
    hidden = policy.hidden_size
    dim = 128 if hidden >= 2048 else 64 if hidden >= 256 else 16
    kv_heads = max(round(hidden / dim / 4), 1)
    return {
        "model_type": OWN,
        "hidden_size": hidden,
        "intermediate_size": max(3 * hidden, min(8 * hidden, 8192)),  # A narrow one costs little.
        "num_attention_heads": 4 * kv_heads,
        "num_key_value_heads": kv_heads,
        "head_dim": dim,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e6,
    }


def build_head(settings: Mapping[str, Any], policy: Any, dtype: torch.dtype) -> Head:
    """`policy` is its text config. Like `build_model`, it allocates nothing."""
    try:
        with torch.device("cpu"):
            head = _build(dict(settings), policy, dtype)
    except ModelError:
        raise
    except Exception as error:
        raise ModelError(f"its config has a missing or unusable setting: {error!r}") from error
    if head.embedding is None and head.width != policy.hidden_size:
        raise ModelError(f"its hidden_size is {head.width}, and the policy's {policy.hidden_size}")
    return head


def _build(settings: dict[str, Any], policy: Any, dtype: torch.dtype) -> Head:
    from transformers import AutoConfig

    if settings.get("model_type") == MTP:
        if policy.model_type not in _WITH_MTP:
            raise ModelError(f"only {', '.join(_WITH_MTP)} have an MTP layer that is supported")
        return MultiTokenHead(Scope(policy, dtype, 1), qwen3_5.mtp_block, policy, offset=1.0)
    if settings.get("model_type") == OWN:
        config = AutoConfig.for_model(**settings | {"model_type": "qwen3", "num_hidden_layers": 1})
        scope = Scope(config, dtype, 1)
        return MultiTokenHead(scope, lambda layer: qwen3.block(layer, 0), policy, offset=0.0)
    # The Speculators library keeps the layer's settings apart, and has another default.
    if layer := settings.pop("transformer_layer_config", None):
        settings = {"norm_before_residual": True, **settings, **layer}
    settings |= settings.pop("eagle_config", None) or {}
    if settings.get("model_type") not in ("llama", "qwen3") or settings["num_hidden_layers"] != 1:
        raise ModelError("an EAGLE-3 head must be one layer, of model_type llama or qwen3")
    return Eagle3Head(Scope(AutoConfig.for_model(**settings), dtype, 1), policy)
