"""A draft head that learns from a policy's rollouts."""

import json
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import Tensor, nn

from rollout import checks
from rollout.drafts import find_head
from rollout.engine.models.heads import MultiTokenHead, build_head, own_settings
from rollout.engine.models.registry import build_model
from rollout.engine.scheduling.drafts import HEAD_DEPTH
from rollout.errors import ModelError, RequestError, WeightError
from rollout.loading import find_model
from rollout.results import Rollout
from rollout.sampling.logprobs import logit_scale
from rollout.train.scoring import forward
from rollout.train.unrolled import UnrolledContext
from rollout.weights.sources import read_source
from rollout.weights.store import WeightStore
from rollout.weights.update import Update, UpdateOptions

_TOKENS_AT_ONCE = 1024  # Whose logits exist together.
_DEPTH_DECAY = 0.8  # A later draft counts only if the earlier ones are right.
_Measure = Callable[[Tensor, Tensor], Tensor]


class DraftHead(nn.Module):
    """One layer that learns to guess the policy's next tokens. Give it to `Engine(speculation=)`,
    and after training steps to `update_draft_weights`.

    It borrows the policy's embedding and output layer. Its parameters are its own, in float32, and
    no gradient of its loss reaches the policy.

    Args:
        model: The aligned policy, with any wrapper such as DDP around it.
        start: A folder or hub id from `save_pretrained`, or "mtp" for the MTP layer of the policy's
            checkpoint. By default the head is new.
    """

    _policy: nn.Module

    def __init__(self, model: nn.Module, start: str | os.PathLike[str] | None = None) -> None:
        super().__init__()
        config = find_model(model, None, needs_weights=False).config
        found = (own_settings(config), None) if start is None else find_head(start, config)
        head = found and build_head(found[0], config, torch.float32)
        if found is None or not isinstance(head, MultiTokenHead):
            raise ModelError(f'start must be "mtp" or a saved DraftHead, and {start!r} is neither')
        (self.head_settings, entries), self._head = found, head
        self.__dict__["_policy"] = model  # Not a submodule, or it would be among the parameters.
        self._decoder, device = build_model(config), next(model.parameters()).device
        self.weights = nn.ParameterList(torch.zeros(s.shape, device=device) for s in head.specs)
        with torch.no_grad():
            if entries is None:
                self._initialise()
            else:
                try:
                    (update := Update(self._store(), UpdateOptions())).check_source(entries)
                except WeightError as error:
                    raise ModelError(f"{start} could not be loaded: {error}") from error
                update.write_source(entries)

    def forward(
        self, rollouts: Iterable[Rollout], *, temperature: float = 1.0, depth: int = 3
    ) -> Tensor:
        """The loss: its KL divergence from the policy's present distribution, averaged over the
        rollouts' sampled positions and over drafts of up to `depth` tokens.

        It runs the policy on them once, without gradients. Conversations will do too.
        """
        if not 1 <= (depth := checks.integer("depth", depth)) <= HEAD_DEPTH:
            raise RequestError(f"depth must be from 1 to {HEAD_DEPTH}, not {depth}")
        losses = self._compare(rollouts, temperature, depth, _divergence)
        shares = _DEPTH_DECAY ** torch.arange(depth, device=losses.device)
        return losses @ shares / shares.sum()

    def overlap(self, rollouts: Iterable[Rollout], *, temperature: float = 1.0) -> float:
        """The probability that its first guess shares with the policy's, on average. Rejection
        sampling would accept that share of first drafts, and the engine at least `x / (2 - x)`."""
        with torch.no_grad():
            return float(self._compare(rollouts, temperature, 1, _shared_mass))

    def checkpoint(self) -> dict[str, Tensor]:
        """Its weights, under the names that an MTP layer's have."""
        return {each.name: each.load().detach() for each in self._store().entries()}

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        (path := Path(folder)).mkdir(parents=True, exist_ok=True)
        tensors = {
            name: each.cpu().contiguous().clone() for name, each in self.checkpoint().items()
        }
        save_file(tensors, path / "model.safetensors")
        (path / "config.json").write_text(json.dumps(self.head_settings, indent=2) + "\n")

    def _compare(
        self, rollouts: Iterable[Rollout], temperature: float, depth: int, measure: _Measure
    ) -> Tensor:
        """By depth: the mean of a measure between its log-probabilities and the policy's."""
        scale = logit_scale(checks.number("temperature", temperature, 0))
        if not (usable := [each for each in map(_ids_and_anchors, rollouts) if each[1]]):
            raise RequestError("the rollouts have no sampled token to learn from")
        ids, anchors = zip(*usable, strict=True)
        firsts, rests, ends = [x[:1] for x in ids], [x[1:] for x in ids], self._decoder
        with torch.no_grad():
            hidden = torch.cat(
                forward(self._policy, firsts, rests, hidden_states=True).hidden_states or []
            )
            names = ends.embedding.name, ends.head.tied_to or ends.head.name
            embedding, output = (each.to(hidden.dtype) for each in self._policy_weights(*names))

        def logprobs(states: Tensor) -> Tensor:
            logits = F.linear(states, output)
            if cap := ends.logit_cap:
                logits = (logits / cap).tanh() * cap
            return (logits * scale).log_softmax(-1, torch.float32)

        def measured(own: Tensor, policy: Tensor) -> Tensor:
            """The gradient of `own` is found at once, so that no logits are kept for it."""
            leaf = own.detach().requires_grad_(own.requires_grad)
            total = measure(logprobs(leaf), logprobs(policy))
            if not own.requires_grad:
                return total
            (gradient,) = torch.autograd.grad(total, leaf)
            return total.detach() + ((own - own.detach()) * gradient).sum()

        context = UnrolledContext(self._store(), [len(each) for each in rests], anchors, hidden)
        tokens = torch.tensor([token for rest in rests for token in rest], device=hidden.device)
        means, drafted = [], self._head(embedding[tokens], hidden, context)[context.at]
        for nth in range(depth):
            if nth:
                drafted = self._head(embedding[tokens[context.go_deeper()]], drafted, context)
            known, wanted = context.has_next.nonzero()[:, 0], context.at + 1
            sums = [
                measured(drafted[some], hidden[wanted[some]])
                for some in known.split(_TOKENS_AT_ONCE)
            ]
            means.append(torch.stack(sums).sum() / max(len(known), 1))
        return torch.stack(means)

    def _store(self) -> WeightStore:
        weights = iter(self.weights)
        return WeightStore(self._head.specs, lambda *_: next(weights))

    def _policy_weights(self, *names: str) -> list[Tensor]:
        loaded = {
            each.name: each.load() for each in read_source(self._policy) if each.name in names
        }
        return [loaded[name] for name in names]

    def _initialise(self) -> None:
        """It starts as the sum of its two inputs, at the size of the policy's own hidden states."""
        store, head, norm = self._store(), self._head, self._decoder.norm
        generator = torch.Generator().manual_seed(0)  # Every data-parallel rank draws the same.
        for weight in self.weights:
            noise = torch.randn(weight.shape, generator=generator, device="cpu") * 0.02
            weight.copy_(noise if weight.ndim > 1 else torch.ones_like(noise))
        store[head.join.weight].copy_(torch.eye(head.width).repeat(1, 2) / 2)
        (gain,) = self._policy_weights(norm.weight.name)
        store[head.norm.weight].copy_((gain + norm.offset) * self._decoder.logit_scale)


def _ids_and_anchors(rollout: Any) -> tuple[list[int], list[int]]:
    """An anchor is a position whose next token was sampled: there the head starts a draft."""
    if hasattr(rollout, "loss_mask"):
        return rollout.token_ids, [at - 1 for at, is_own in enumerate(rollout.loss_mask) if is_own]
    if not isinstance(rollout, Rollout):
        raise RequestError(
            f"it learns from rollouts or conversations, not {type(rollout).__name__}"
        )
    ids = rollout.prompt_ids + rollout.token_ids
    return ids, [*range(len(rollout.prompt_ids) - 1, len(ids) - 1)]


def _divergence(own: Tensor, policy: Tensor) -> Tensor:
    return F.kl_div(own, policy, reduction="sum", log_target=True)


def _shared_mass(own: Tensor, policy: Tensor) -> Tensor:
    return torch.minimum(own, policy).exp().sum()
