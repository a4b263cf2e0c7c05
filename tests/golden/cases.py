"""The models and engine options whose bits are pinned.

Triton compiles a kernel for each shape, so these reuse the shapes of the gate's other tests.
"""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Case:
    variant: str  # A key of `tests.variants.VARIANTS`.
    config: dict = field(default_factory=dict)  # Overrides the variant's.
    arithmetic: dict = field(default_factory=dict)  # Options of both `Engine` and `train.align`.
    lora: str | None = None  # As `train.align` takes it.


# A variant that is added later has no bits in the release, so these are listed.
RELEASED_VARIANTS = [
    "llama", "llama-biases", "llama-llama3", "llama-linear", "llama-yarn", "llama-yarn-tuned",
    "mistral", "mistral-window", "qwen2", "qwen2-later-layers-slide", "qwen3",
    "qwen3-first-layer-slides", "qwen3-moe", "qwen3-moe-some-layers", "mixtral", "granitemoe",
    "gemma3", "phi3", "phi3-longrope",
]  # fmt: skip
DTYPES = ["float32", "float16", "bfloat16"]
FP8 = {"kv_dtype": "fp8"}

CASES = {
    # Real models' heads, and a vocabulary that spans several tiles of the sampler's kernels.
    "wide": Case("qwen3", {"hidden_size": 128, "head_dim": 128, "vocab_size": 9008}),
    "fp8": Case("qwen3", {"head_dim": 64}, FP8),
    "fp8-window": Case("mistral", {"head_dim": 64, "sliding_window": 100}, FP8),
    "adapters": Case("qwen3", lora="adapter"),
    "adapters-gelu": Case("gemma3", lora="adapter"),
    "lora-merged": Case("qwen3", lora="merged"),
    "vocab-limit": Case("qwen3", arithmetic={"vocab_limit": 260}),
    **{name: Case("qwen3", arithmetic={"dtype": name}) for name in DTYPES},
    **{name: Case(name) for name in RELEASED_VARIANTS},
}
