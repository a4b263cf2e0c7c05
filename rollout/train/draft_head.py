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
from rollout.weights.modules import headed_model_in, module_entries
from rollout.weights.sources import read_source
from rollout.weights.store import WeightStore
from rollout.weights.update import Update, UpdateOptions

_TOKENS_AT_ONCE = 2048  # Whose logits exist together.
_DEPTH_DECAY = 0.8  # A later draft counts only if the earlier ones are right.
_STATE_DTYPES = torch.bfloat16, torch.float16, torch.float32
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
        self,
        rollouts: Iterable[Rollout],
        *,
        temperature: float = 1.0,
        depth: int = 3,
        hidden_states: Iterable[Tensor] | None = None,
    ) -> Tensor:
        """The loss: its KL divergence from the policy's present distribution, averaged over the
        rollouts' sampled positions and over drafts of up to `depth` tokens.

        It runs the policy on them once, without gradients, unless it is given their
        `hidden_states`. Conversations will do too.
        """
        if not 1 <= (depth := checks.integer("depth", depth)) <= HEAD_DEPTH:
            raise RequestError(f"depth must be from 1 to {HEAD_DEPTH}, not {depth}")
        losses = self._compare(rollouts, hidden_states, temperature, depth, _divergence)
        shares = _DEPTH_DECAY ** torch.arange(depth, device=losses.device)
        return losses @ shares / shares.sum()

    @torch.no_grad()
    def hidden_states(self, rollouts: Iterable[Rollout]) -> list[Tensor]:
        """The policy's, at each rollout's tokens but the last, prompt included. Running the policy
        costs more than a step of the head, so keep them for several while its weights stand."""
        ids = [_ids_and_anchors(each)[0] for each in rollouts]
        firsts, rests = [each[:1] for each in ids], [each[1:] for each in ids]
        return forward(self._policy, firsts, rests, hidden_states=True).hidden_states or []

    @torch.no_grad()
    def overlap(self, rollouts: Iterable[Rollout], *, temperature: float = 1.0) -> float:
        """The probability that its first guess shares with the policy's, on average. Rejection
        sampling would accept that share of first drafts, and the engine at least `x / (2 - x)`."""
        return float(self._compare(rollouts, None, temperature, 1, _shared_mass))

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
        self,
        rollouts: Iterable[Rollout],
        hidden_states: Iterable[Tensor] | None,
        temperature: float,
        depth: int,
        measure: _Measure,
    ) -> Tensor:
        """By depth: the mean of a measure between its log-probabilities and the policy's."""
        scale = logit_scale(checks.number("temperature", temperature, 0))
        by_rollout = [*map(_ids_and_anchors, rollouts := list(rollouts))]
        rests, anchors = [ids[1:] for ids, _ in by_rollout], [each for _, each in by_rollout]
        if not any(anchors):
            raise RequestError("the rollouts have no sampled token to learn from")
        states = self.hidden_states(rollouts) if hidden_states is None else list(hidden_states)
        if not all(isinstance(each, Tensor) and each.dtype in _STATE_DTYPES for each in states):
            raise RequestError("hidden_states must be tensors in bfloat16, float16 or float32")
        if [each.shape for each in states] != [(len(each), self._head.width) for each in rests]:
            raise RequestError("hidden_states must be head.hidden_states of these same rollouts")
        hidden = torch.cat(states).detach().to(self.weights[0].device)
        embedding, output = (each.to(hidden.dtype) for each in self._policy_tables())

        def logprobs(states: Tensor) -> Tensor:
            if cap := self._decoder.logit_cap:
                return (F.linear(states / cap, output).tanh() * (cap * scale)).log_softmax(-1)
            return F.linear(states * scale, output).log_softmax(-1)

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

    def _policy_tables(self) -> list[Tensor]:
        """Its embedding and its output layer, with any adapters merged."""
        policy = headed_model_in(self._policy)
        layers = policy.get_input_embeddings(), policy.get_output_embeddings()
        return [module_entries(layer)[0].load() for layer in layers]

    def _initialise(self) -> None:
        """Its block starts by adding nothing, and its logits start flatter than the policy's."""
        store, head, norm = self._store(), self._head, self._decoder.norm
        generator = torch.Generator().manual_seed(0)  # Every data-parallel rank draws the same.
        for spec, weight in zip(head.specs, self.weights, strict=True):
            if weight.ndim == 1:
                weight.fill_(1)
            elif not spec.name.endswith(("o_proj.weight", "down_proj.weight")):
                weight.copy_(torch.randn(weight.shape, generator=generator, device="cpu") * 0.02)
        (gain,) = (e.load() for e in read_source(self._policy) if e.name == norm.weight.name)
        store[head.norm.weight].copy_(0.4 * (gain + norm.offset) * self._decoder.logit_scale)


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
    return F.kl_div(own, policy, reduction="none", log_target=True).sum(dtype=torch.float32)


def _shared_mass(own: Tensor, policy: Tensor) -> Tensor:
    return torch.minimum(own, policy).exp().sum(dtype=torch.float32)
