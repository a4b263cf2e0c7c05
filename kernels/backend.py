"""The operations that a back end supplies. `kernels/cpu` and `kernels/triton` implement them."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor

from rollout.kernels.batch import Draws, Processors
from rollout.kernels.chunked import ChunkedTree
from rollout.kernels.fp8 import Fp8Rows, Matrix
from rollout.kernels.layout import (
    PLAIN_ROPE,
    Activation,
    Adapt,
    Attend,
    ClampedWeights,
    Gather,
    HeadNorm,
    Heads,
    LatentWeights,
    LayerCache,
    RopeStyle,
    SigmoidRouting,
    Spans,
)
from rollout.kernels.recurrent import Recur, Runs
from rollout.kernels.tree import AttendTree, PrefixTree


class Backend(Protocol):
    """Every operation is batch-invariant: an output row's bits depend on that row's inputs alone.

    Activations have the model's dtype. Logits [rows, vocab], and `scale` [rows], which is one over
    the temperature, are float32. Ids are int32.
    """

    # cuBLAS and FlashInfer stand in for Triton's positional-only operations, by `replace`.
    __dataclass_fields__: ClassVar[dict[str, Any]]

    def compile_only(self) -> AbstractContextManager[None]:
        """Inside, operations only compile their kernels, if they have any to compile."""

    def kv_dtype(self, dtype: torch.dtype, *, fp8: bool) -> torch.dtype:
        """In which the KV pool holds the keys and values of a model of this dtype."""

    def quantise_weight(self, rows: Tensor) -> Fp8Rows:
        """With the bits of that function in `kernels/fp8.py`."""

    def linear(self, x: Tensor, weight: Matrix, bias: Tensor | None, /) -> Tensor:
        """x [tokens, in] @ weight [out, in].T + bias [out], summed in float32 and rounded once.

        For an FP8 weight, here and in `moe`, `x` is quantised as `kernels/fp8.py` says.
        """

    def gated_linear(self, x: Tensor, weight: Matrix, bias: Tensor | None, gelu: bool, /) -> Tensor:
        """`gate(linear(...))`, with the same bits: [tokens, out / 2]."""

    def gate(self, both: Tensor, gelu: bool = False) -> Tensor:
        """SwiGLU or GeGLU of [tokens, 2 * n], whose even columns are the gates of the odd ones."""

    def gate_gradient(self, both: Tensor, gradient: Tensor, gelu: bool = False) -> Tensor:
        """The gradient of `both`, from the gradient [tokens, n] of `gate(both)`."""

    def squared_relu(self, x: Tensor) -> Tensor: ...

    def sigmoid_gate(self, x: Tensor, gates: Tensor, added: Tensor | None = None) -> Tensor:
        """`x * sigmoid(gates) + added`, rounded once. `gates` has one column, or as many as `x`."""

    def logits(
        self, x: Tensor, weight: Tensor, out: Tensor | None = None, bias: Tensor | None = None
    ) -> Tensor:
        """x [tokens, in] @ weight [out, in].T + bias, left in float32."""

    def soft_cap(self, logits: Tensor, cap: float) -> Tensor:
        """`cap * tanh(logits / cap)`, in place."""

    def head_linear(self, x: Tensor, weight: Tensor) -> Tensor:
        """x [tokens, heads, in] @ weight [heads, out, in].mT, head by head. Both may be views."""

    def add_rms_norm(
        self, x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, offset: float = 0.0
    ) -> tuple[Tensor, Tensor]:
        """The RMSNorm of `x + residual` [tokens, hidden] with a gain of `weight + offset`, and that
        sum. The sum is rounded before the norm. Without a residual, `x` may be some columns of a
        wider tensor."""

    def route(
        self,
        logits: Tensor,
        top_k: int,
        normalise: bool,
        given: Tensor | None,
        sigmoid: SigmoidRouting | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Each token's experts and their float32 routing weights, both [tokens, top_k].

        The experts are those `given`, or else those with the largest `logits` [tokens, experts],
        largest first and the lowest index among equals. With `normalise` the softmax is over them.
        With `sigmoid`, its scores take the place of both logits and softmax.
        """

    def moe(
        self,
        x: Tensor,  # [tokens, hidden]
        experts: Tensor,  # [tokens, top_k]
        routing_weights: Tensor,  # [tokens, top_k]
        gate_up: Matrix,  # [experts, 2 * inner, hidden], the gates above the ups
        down: Matrix,  # [experts, hidden, inner]
        gather: Gather | None = None,  # Between the GEMMs, if the weights are one rank's rows.
        activation: Activation = "swiglu",
    ) -> Tensor:
        """Rounds each expert's output, and adds them by weight in float32, first choice first."""

    def clamped_moe(
        self,
        x: Tensor,
        experts: Tensor,
        routing_weights: Tensor,
        weights: ClampedWeights,
        gather: Gather | None = None,
    ) -> Tensor:
        """As `moe`. A bias is added in float32, before its product is rounded."""

    def plan_adapters(self, slot_of: Tensor, slots: int) -> Adapt:
        """Prepares one step's LoRA. `slot_of` [tokens] is an adapter slot, or `slots` for none."""

    def next_inputs(self, columns: Tensor, state: Tensor) -> Tensor:
        """Returns this step's [(token id, is live, position, each slot mapping), tokens], and moves
        `columns` on to the next step.

        `columns` is [(token id, row, position, LoRA slot, each slot mapping, each next page),
        tokens], and `state` is as in `advance`. The spare row, 0, and a `DONE` one are not live.
        """

    def rotate_and_store(
        self,
        qkv: Tensor,  # [tokens, (query heads + 2 * KV heads) * dim]
        cos_sin: Tensor,  # float32 [positions, rotated dimensions]: cosines, then sines
        positions: Tensor,  # [tokens]
        slot_mapping: Tensor,  # [tokens], each page * PAGE + offset
        cache: LayerCache,
        norm: HeadNorm | None,
        style: RopeStyle = PLAIN_ROPE,
    ) -> Tensor:
        """Applies QK-norm and RoPE, stores K and V, and returns Q [tokens, query heads, dim]."""

    def rotate_gradient(
        self,
        qkv: Tensor,
        cos_sin: Tensor,
        positions: Tensor,
        norm: HeadNorm | None,
        gradients: Sequence[Tensor],  # Of Q, K and V, as `AttendTree.gradients` gives them.
        style: RopeStyle = PLAIN_ROPE,
    ) -> list[Tensor]:
        """The gradients of `rotate_and_store`'s `qkv`, and then of any norm's two gains."""

    def absorb_and_store(
        self,
        queries: Tensor,  # [tokens, heads, dim], the dimensions that RoPE turns last
        compressed: Tensor,  # [tokens, latent + rotated dimensions]
        cos_sin: Tensor,
        positions: Tensor,
        slot_mapping: Tensor,
        cache: LayerCache,
        weights: LatentWeights,
        interleaved: bool,
    ) -> Tensor:
        """MLA's `rotate_and_store`. It stores the normed latent and the rotated key. The queries
        that it returns have absorbed `key_up`: [tokens, heads, latent + rotated dimensions]."""

    def workspace_words(
        self, heads: Heads, max_rows: int, max_length: int, groups: int, pages: int, /
    ) -> int:
        """How many int32 words `plan_attention` needs for steps within these limits."""

    def plan_attention(
        self, spans: Spans, heads: Heads, workspace: Tensor, max_length: int, /
    ) -> Attend:
        """Prepares one step. The result is valid until the workspace is given to the next step."""

    def plan_tree_attention(
        self, tree: PrefixTree, heads: Heads, device: torch.device
    ) -> AttendTree:
        """Prepares one forward and backward pass of a trainer."""

    def plan_chunks(self, tree: PrefixTree, device: torch.device) -> ChunkedTree:
        """Prepares the backward pass of a trainer's recurrent layers. It is not batch-invariant."""

    def plan_recurrence(
        self, runs: Runs, positions: Tensor, is_live: Tensor, bases: Tensor | None
    ) -> Recur:
        """Prepares one step on the device, and moves each slot's base in `bases` to where the step
        leaves it. `positions` and `is_live` are by token."""

    def process_logits(
        self, logits: Tensor, counts: Tensor, positions: Tensor, processors: Processors, out: Tensor
    ) -> None:
        """Adds the biases, then applies the penalties, and then sets banned ids to -inf.

        `counts`, int32 [rows of the batch, vocab], is twice how often an id is in a row's output,
        and is not 0 for an id of its prompt.
        """

    def cutoffs(
        self,
        logits: Tensor,
        scale: Tensor,
        top_k: Tensor,
        top_p: Tensor,
        log_min_p: Tensor,
        workspace: Tensor | None = None,  # Like the logits.
    ) -> Tensor:
        """The least logit [rows] that the filters keep, so ties are kept or cut together.

        Top-p counts within the mass that top-k kept. The filters are [rows], and are off at
        `top_k == 0`, `top_p == 1` and `log_min_p == -inf`.
        """

    def draw(
        self,
        logits: Tensor,
        scale: Tensor,
        cutoff: Tensor | None,
        keys: Tensor,
        listed: Tensor | None = None,
    ) -> Tensor:
        """One id per row from softmax(logits * scale) over the logits >= cutoff; -1 if all -inf.

        Scale 0 is greedy, and ties go to the lowest id. `keys`, int64 [rows, 2], decide the noise.
        The logits may be of the `listed` ids alone. Each of those keeps its own noise.
        """

    def kept_ids(
        self, logits: Tensor, scale: Tensor, cutoff: Tensor | None, tokens: Tensor, wanted: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The ids that `draw` could have drawn, for the rows that are `wanted`.

        Returns runs [rows, ceil(vocab / 32)] and their lengths. A run has the ids in ascending
        order if they are fewer than its words, or else bit `i % 32` of word `i // 32` for id `i`.
        """

    def record(
        self, ring: Tensor, cursors: Tensor, values: Tensor, lengths: Tensor | None = None
    ) -> None:
        """Copies each row of `values`, or its first `lengths`, to `ring[cursor % len(ring)]`. On a
        GPU the ring is in the host's pinned memory."""

    def advance(self, state: Tensor, draws: Draws, tokens: Tensor, counts: Tensor | None) -> None:
        """Appends the tokens to `state`, int64 [rows, (stream, history, last token)], and to any
        `counts` that has their row, and moves `draws` on to the next step."""

    def logprobs(self, logits: Tensor, scale: Tensor, ids: Tensor, cutoff: Tensor | None) -> Tensor:
        """log_softmax(logits * scale) over the logits >= cutoff, at `ids` [rows, k].

        It is NaN at an id of -1, and in a row with a NaN, a +inf or nothing but -inf.
        """

    def entropy(self, logits: Tensor, scale: Tensor) -> Tensor:
        """Of each row's softmax(logits * scale), in nats: [rows]."""

    def likeliest(self, logits: Tensor, count: int) -> Tensor:
        """Ids [rows, count] by falling logit, the lowest id first among equals."""
