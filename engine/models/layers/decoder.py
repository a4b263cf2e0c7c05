"""A decoder: the embedding, a stack of blocks, a last norm and the head."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from rollout.engine.cache.spec import page_shares
from rollout.engine.models.layers.attention import Attention
from rollout.engine.models.layers.block import AnyBlock, FeedForward, ForwardContext, scaled
from rollout.engine.models.layers.delta_net import GatedDeltaNet
from rollout.engine.models.layers.latent_attention import LatentAttention
from rollout.engine.models.layers.mamba import Mamba2
from rollout.engine.models.layers.moe import MoE
from rollout.engine.models.layers.norm import RMSNorm
from rollout.engine.models.layers.rope import RoPE
from rollout.engine.models.scope import Scope
from rollout.engine.models.settings import scalar_head
from rollout.errors import ModelError

FINAL = -1
"""As a tap: the normed hidden states. Any other is the residual stream after so many blocks."""


class Stack:
    """Some blocks, and what the engine must know of them to keep their caches."""

    def __init__(self, scope: Scope, blocks: Sequence[AnyBlock]) -> None:
        self.blocks, self.dtype, self.width = blocks, scope.dtype, scope.config.hidden_size
        self.specs, self.fp8_weights = scope.declared, scope.fp8_weights
        layers = [layer for each in blocks for layer in each.layers]
        self.linears = [linear for each in layers for linear in each.linears]  # For every token.
        self.mlps = [each for each in layers if isinstance(each, FeedForward)]
        self.moe_layers = [each for each in layers if isinstance(each, MoE)]
        self.attention_layers = [
            each for each in layers if isinstance(each, Attention | LatentAttention)
        ]
        self.recurrent_layers = [
            each for each in layers if isinstance(each, GatedDeltaNet | Mamba2)
        ]
        if not self.attention_layers:
            raise ModelError("layer_types has no full_attention layer, and the engine needs one")
        self.head_shapes = page_shares([each.heads for each in self.attention_layers])
        self.heads = next(iter(self.head_shapes))  # Those with the most KV.
        self.ropes = list(dict.fromkeys(each.rope for each in self.attention_layers))
        limits = [each.max_positions for each in self.ropes if each.max_positions]
        self.max_positions: int = min(limits, default=scope.config.max_position_embeddings)

    @property
    def mlp_widths(self) -> set[int]:
        return {n for m in self.mlps for n in (m.widths if isinstance(m, MoE) else [m.inner])}

    def rope_tables(self, positions: int) -> dict[RoPE, Tensor]:
        return {each: each.table(positions) for each in self.ropes}


class Decoder(Stack):
    def __init__(
        self,
        scope: Scope,
        block: Callable[[Scope, int], AnyBlock],
        *,
        norm: Callable[[Scope], RMSNorm] = RMSNorm,
        embedding_scale: float = 1.0,
        logit_scale: float = 1.0,
        logit_cap: float | None = None,  # Soft capping, of a language model's logits.
    ) -> None:
        config, layers = scope.config, scope / "model.layers"
        self.vocab_size: int = config.vocab_size
        table = config.vocab_size, config.hidden_size
        self.embedding = scope.weight("model.embed_tokens.weight", *table)
        super().__init__(scope, [block(layers / n, n) for n in range(config.num_hidden_layers)])
        self.has_scalar_head, self.head_bias = scalar_head(config) is not None, None
        if self.has_scalar_head:
            self.head, logit_scale = scope.weight("score.weight", 1, config.hidden_size), 1.0
            is_by_token = scalar_head(config) == "ForTokenClassification"
            if is_by_token and getattr(config, "token_classification_bias", True):
                self.head_bias = scope.weight("score.bias", 1)
        else:
            tied_to = self.embedding.name if config.tie_word_embeddings else None
            self.head = scope.weight("lm_head.weight", *table, tied_to=tied_to)
        self.norm = norm(scope / "model.norm")
        self.embedding_scale, self.logit_scale = embedding_scale, logit_scale
        self.logit_cap = float(logit_cap) if logit_cap else None

    def scaled_embeddings(self, x: Tensor) -> Tensor:
        """The factor is rounded to the dtype, as it was when Gemma was trained."""
        if self.embedding_scale == 1:
            return x
        return x * torch.tensor(self.embedding_scale, dtype=x.dtype, device="cpu").item()

    def __call__(
        self, embeddings: Tensor, context: ForwardContext, taps: Sequence[tuple[int, Tensor]] = ()
    ) -> Tensor:
        """From rows of `embedding` to the normed hidden states, which `head` turns into logits.
        Each of the `taps` gets a copy of a state on the way, for a draft head."""

        def tap(number: int, x: Tensor, residual: Tensor | None) -> None:
            for copy in (copy for wanted, copy in taps if wanted == number):
                copy.copy_(x) if residual is None else torch.add(x, residual, out=copy)

        x, residual = self.scaled_embeddings(embeddings), None
        tap(0, x, residual)
        for number, block in enumerate(self.blocks, 1):
            x, residual = block(x, residual, context)
            tap(number, x, residual)
        hidden = scaled(context.add_rms_norm(x, residual, self.norm)[0], self.logit_scale)
        tap(FINAL, hidden, None)
        return hidden
