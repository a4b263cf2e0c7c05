"""The constants and tensor layouts that both back ends share.

The constants are part of the arithmetic: changing one changes the bits of every result.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

PAGE = 64
"""Slots in a KV page. Attention visits keys one page, or tile, at a time."""

CHUNK_PAGES = 8
"""Pages in a chunk, the unit that GPU attention reduces from an empty state."""

UNIT_MASS = 2.0**40
"""Probability mass is summed as int64 in units of 1 / UNIT_MASS, so the order cannot matter."""

FP8_HEADROOM, FP8_LEAST_EXPONENT = 7, 127 - 14
"""An FP8 scale is 2**(e - FP8_HEADROOM), where e is the exponent of the head's largest value, which
so lands in [128, 256). Its biased exponent is at least FP8_LEAST_EXPONENT, to fit in float16."""

LEAST_SCORE_SUM = 1e-20
"""Added to the sum of a token's sigmoid routing scores, which may all be 0, before it divides."""

GELU_LINEAR, GELU_CUBIC = 2 * (2 / math.pi) ** 0.5, 2 * (2 / math.pi) ** 0.5 * 0.044715
"""The tanh form of GELU is x * sigmoid(GELU_LINEAR * x + GELU_CUBIC * x**3)."""


Activation = Literal["swiglu", "geglu", "relu2"]
"""Of experts. The squared ReLU has no gate, so its first projection has half as many rows."""


@dataclass(frozen=True)
class Heads:
    """The shape of one attention layer."""

    query: int
    kv: int
    dim: int
    # With multi-head latent attention (MLA) there is one KV head, and its value is the first
    # `latent` dimensions of its key. The others are those that RoPE turns.
    latent: int | None = None
    scaling: float | None = None  # Of MLA's scores. Any others are scaled by dim ** -0.5.

    @property
    def value_dim(self) -> int:
        return self.latent or self.dim

    @property
    def group(self) -> int:
        """Query heads per KV head."""
        return self.query // self.kv


class LayerCache(NamedTuple):
    """One layer's share of the KV pool. Both tensors are [pages, kv heads, PAGE, dim].

    The order of the elements within one head of one page is the back end's own affair. With
    MLA the two are one tensor.
    """

    keys: Tensor
    values: Tensor
    scales: Tensor | None = None  # With FP8: [pages, kv heads, (keys, values), PAGE].


class LatentWeights(NamedTuple):
    """What MLA needs before attention."""

    key_up: Tensor  # [heads, dimensions without RoPE, latent]: from a latent to each head's key.
    gain: Tensor  # Of the latent's RMSNorm.
    eps: float


class Routed(NamedTuple):
    """Both are [tokens, top_k]."""

    experts: Tensor  # int32
    weights: Tensor  # float32


class ClampedWeights(NamedTuple):
    """gpt-oss's experts. With the gate cut to at most `limit`, and the up to within it, the
    activation is gate * sigmoid(alpha * gate) * (up + 1)."""

    gate_up: Tensor  # [experts, hidden, 2 * inner], whose even columns are the gates of the odd.
    gate_up_bias: Tensor  # [experts, 2 * inner]
    down: Tensor  # [experts, inner, hidden]
    down_bias: Tensor
    alpha: float
    limit: float


class SigmoidRouting(NamedTuple):
    """DeepSeek-V3's router. An expert's score is the sigmoid of its logit."""

    choice_bias: Tensor  # float32 [experts]: added to the scores for the choice, not the weights.
    # Experts are chosen from the `top_groups` groups whose two best have the largest sum.
    groups: int
    top_groups: int
    scale: float  # Of the routing weights.


class HeadNorm(NamedTuple):
    """QK-norm: an RMSNorm over each query and key head, applied before RoPE."""

    query: Tensor
    key: Tensor
    eps: float
    offset: float = 0.0  # Added to both weights.
    values: bool = False  # Whether each value head is normed too, with no gain.


class RopeStyle(NamedTuple):
    """How RoPE's table is applied to a head."""

    interleaved: bool = False  # A pair is two neighbours. By default it has one of each half.
    # Llama 4's attention temperature: a query grows by 1 + growth * ln(1 + position // period).
    growth: float = 0.0
    period: int = 1


PLAIN_ROPE = RopeStyle()


@dataclass(frozen=True)
class Spans:
    """A step's tokens as runs of consecutive positions, packed end to end, one run per row.

    Row `i` holds positions `starts[i]` to `starts[i] + counts[i] - 1`. `block_tables[g, i, t]` is
    the page with its `t`-th tile of keys in cache group `g`, and may be anything for a tile that
    none of its tokens sees there. The first group has the widest window. Put one-token rows first:
    that is faster, with equal bits.
    """

    starts: NDArray[np.int64]
    counts: NDArray[np.int64]
    block_tables: NDArray[np.int32]
    # The tables cover so many positions from a row's start, under a chunk: of all rows, or of each.
    horizon: NDArray[np.int64] = field(default_factory=lambda: np.ones(1, np.int64))
    # Each run of so many rows is one sequence's last token and its drafts. They have one start,
    # horizon and table, and `Attend.at` gives each its own position.
    width: int = 1

    @property
    def leading_singles(self) -> int:
        """How many rows come before the first that has several tokens."""
        return int(np.argmax(np.append(self.counts, 0) != 1))

    def rows(self, some: slice) -> "Spans":
        horizon = np.broadcast_to(self.horizon, self.starts.shape)[some]
        tables = self.block_tables[:, some]
        return Spans(self.starts[some], self.counts[some], tables, horizon, self.width)


class Attend(Protocol):
    """Causal attention for one step's tokens, planned once and called by every layer."""

    @property
    def variant(self) -> int:
        """Which kernels a decode step launches. Shared chunks and drafts may need others."""

    def __call__(
        self,
        queries: Tensor,
        cache: LayerCache,
        window: int | None,
        out: Tensor,
        group: int = 0,
        sinks: Tensor | None = None,
    ) -> None:
        """`queries` are [tokens, heads, dim]. `out` is [tokens, heads, value dim], or has the heads
        side by side. A query sees its last `window` keys, by this cache group's block table.

        A head's sink is one more score, whose value is 0. It is merged into the softmax last."""

    def in_variant(self, variant: int) -> "Attend":
        """The same by the kernels of this variant, which is no lower than its own."""

    def at(self, positions: Tensor, is_live: Tensor) -> "Attend":
        """The same for any step within the horizon, by int32 [tokens] on the device. The output of
        a token that is not live may be anything."""


class LowRank(NamedTuple):
    """The LoRA adapters of one linear layer, by slot. Beyond its own rank each is zero."""

    lora_a: Tensor  # [slots, rank, inputs]
    lora_b: Tensor  # [slots, outputs, rank]
    ranks: list[int]


class Adapt(Protocol):
    """Each token's adapter, planned once for a step and called by every linear layer."""

    def __call__(
        self,
        x: Tensor,
        adapters: LowRank,
        base: Tensor,
        gelu: bool | None = None,
        overlap: bool = False,
    ) -> Tensor:
        """Returns `base + lora_b @ (lora_a @ x)`. The inner product is rounded, and then the sum.

        Unless `gelu` is None, `gate` is applied to the sum. `overlap` uses programmatic dependent
        launch, so the last launch must be the GEMM for `base`, and ours, not cuBLAS.
        """


Gather = Callable[[Tensor], Tensor]
"""Tensor parallelism's all-gather: from this rank's columns to all ranks' side by side."""


def unroll(counts: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Lists every (i, j) with j < counts[i], in order, as two arrays."""
    owner = np.repeat(np.arange(len(counts)), counts)
    return owner, np.arange(len(owner)) - (np.cumsum(counts) - counts)[owner]
