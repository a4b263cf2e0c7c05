"""Divides the memory budget between the weights, a step's working space and the caches."""

from bisect import bisect
from dataclasses import replace
from typing import NamedTuple

import torch

from rollout.engine.cache.spec import CacheGroups
from rollout.engine.execution.kv_pool import PAGES_COPIED_AT_ONCE, KVPool
from rollout.engine.execution.regions import Carver
from rollout.engine.execution.scratch import HeadScratch, Scratch
from rollout.engine.models.heads import Head
from rollout.engine.models.layers import Decoder, Mamba2, MoE
from rollout.engine.options import Options
from rollout.engine.scheduling.scheduler import Limits
from rollout.errors import ModelError
from rollout.kernels.backend import Backend
from rollout.kernels.layout import PAGE

_CPU_POOL_BYTES = 4 << 30
_LEAST_SNAPSHOTS = 16
_GPU_OVERHEAD_BYTES = 384 << 20  # Compiled kernels, CUDA graphs and the allocator's rounding.


class Models(NamedTuple):
    """They have the same number of pages."""

    policy: Decoder
    draft: Decoder | Head | None
    backend: Backend

    @property
    def all(self) -> list[Decoder | Head]:
        return [self.policy] if self.draft is None else [self.policy, self.draft]


def scored_rows_at_once(device: torch.device) -> int:
    """Scoring holds the logits of this many tokens, however long the sequences are."""
    return 1024 if device.type == "cuda" else 256


def choose_limits(models: Models, weight_bytes: int, options: Options, ranks: int) -> Limits:
    model_length = models.policy.max_positions
    length = options.max_model_len or model_length
    if length > model_length:
        raise ModelError(f"max_model_len={length} exceeds the model's limit of {model_length}")
    rows = min(options.max_running, options.max_step_tokens)
    limits = Limits(
        rows, options.max_step_tokens, length, 0, PAGE, options.prefix_cache, options.speculates,
        has_draft_head=isinstance(models.draft, Head),
    )  # fmt: skip

    groups = _cache_groups(models, length, options)
    limits = replace(limits, groups=groups, repeats_steps=options.attention != "flashinfer")
    if options.host_kv:
        limits = _with_host_tier(models, limits, options, ranks)
    if models.policy.recurrent_layers:
        slots = _state_slots(models, weight_bytes, limits, options)
        limits = replace(limits, rows=min(rows, slots - slots // 5), state_slots=slots)
    if options.kv_tokens is not None:
        tiles = -(-options.kv_tokens // PAGE)
    else:
        # No more than would keep a full batch of the longest sequences.
        useful = max(rows, 256) * -(-length // PAGE)
        tiles = min(_pages_that_fit(models, weight_bytes, limits, options) // len(groups), useful)
    pages, pool_tokens = tiles * len(groups), options.kv_tokens or tiles * PAGE
    longest = min(length, pool_tokens)
    if any(groups.windows) and (options.max_model_len or not options.kv_tokens):
        longest = bisect(
            range(1, length + 1), pages, key=lambda n: sum(groups.least_pages(n, PAGE))
        )
    if longest < (options.max_model_len or 2):
        raise ModelError(
            f"max_model_len={length} exceeds the KV pool of {pool_tokens} tokens; "
            "lower it, or raise memory or kv_tokens"
        )
    return replace(limits, length=longest, pages=pages)


def _with_host_tier(models: Models, limits: Limits, options: Options, ranks: int) -> Limits:
    """Each tensor-parallel rank keeps its own shard, in its share of `host_kv`."""
    page = _page_bytes(models._replace(draft=None), limits, options)
    block = _page_bytes(models, limits, options) if isinstance(models.draft, Head) else page
    per_state = (
        -(-_slot_bytes(models, limits, options) // page) if models.policy.recurrent_layers else 0
    )
    if (blocks := options.host_kv // ranks // block) < 1 + per_state:
        raise ModelError(
            f"host_kv={options.host_kv} is in bytes, and must be at least "
            f"{(1 + per_state) * block * ranks} to hold anything of this model's"
        )
    return replace(limits, host_blocks=blocks, blocks_per_state=per_state)


def _state_slots(models: Models, weight_bytes: int, limits: Limits, options: Options) -> int:
    """One for each row and a quarter more for snapshots, in at most half of what is left for pages.
    They take less if `max_model_len` needs it."""
    rows = min(limits.rows, -(-(options.kv_tokens or limits.rows * PAGE) // PAGE))
    wanted = rows + max(rows // 4, _LEAST_SNAPSHOTS)
    if options.kv_tokens is not None:
        return wanted
    pages = _pages_that_fit(models, weight_bytes, limits, options)
    spare = min(pages // 2, pages - 1 - -(-(options.max_model_len or 0) // PAGE))
    slot_bytes = _slot_bytes(models, limits, options)
    return min(wanted, max(spare * _page_bytes(models, limits, options) // slot_bytes, 1))


def _cache_groups(models: Models, length: int, options: Options) -> CacheGroups:
    """A draft model or head keeps every token's KV, on the policy's page numbers, and
    FlashInfer takes whole block tables. With either, no page is freed early."""
    if models.draft or options.attention == "flashinfer":
        return CacheGroups()
    model = models.policy
    specs = [layer.cache for layer in model.attention_layers]
    # Each token's experts are kept by its slot in the first group, which must then keep them all.
    whole = max(spec.window or length for spec in specs) if model.moe_layers else length
    return CacheGroups.of(
        [replace(s, window=None) if (s.window or 0) >= min(whole, length) else s for s in specs]
    )


def scratch_bytes(models: Models, limits: Limits, options: Options) -> int:
    carver = Carver()
    for model in models.all:
        if isinstance(model, Head):
            HeadScratch.carve(carver, model, models.backend, limits, fp8_kv=options.fp8_kv)
        else:
            Scratch.carve(carver, model, models.backend, limits, fp8_kv=options.fp8_kv)
    return carver.size


def step_bytes(models: Models, limits: Limits, options: Options) -> int:
    """A bound on what a step's tensors hold at once: copied pages, then layers, then logits."""
    copied = PAGES_COPIED_AT_ONCE * _page_bytes(models, limits, options)
    decoders = (each for each in models.all if isinstance(each, Decoder))
    return max(copied, *(_forward_bytes(each, limits, options.device) for each in decoders))


def _page_bytes(models: Models, limits: Limits, options: Options) -> int:
    pools = (
        KVPool.carve(Carver(), m, models.backend, limits, fp8_kv=options.fp8_kv) for m in models.all
    )
    return sum(each.page_bytes for each in pools)


def _slot_bytes(models: Models, limits: Limits, options: Options) -> int:
    scratch = Scratch.carve(Carver(), models.policy, models.backend, limits, fp8_kv=options.fp8_kv)
    return scratch.states.slots[0].nbytes


def _pages_that_fit(models: Models, weight_bytes: int, limits: Limits, options: Options) -> int:
    on_gpu = options.device.type == "cuda"
    page_bytes = _page_bytes(models, limits, options)
    if isinstance(options.memory, int):
        budget = options.memory
    elif on_gpu:
        budget = int(options.memory * torch.cuda.mem_get_info()[0])
    else:
        return max(len(limits.groups), _CPU_POOL_BYTES // page_bytes)
    working = scratch_bytes(models, limits, options) + step_bytes(models, limits, options)
    working += on_gpu * len(models.all) * _GPU_OVERHEAD_BYTES
    most = max(budget - weight_bytes - working, 0) // page_bytes  # Attention's workspace grows too.
    growth = scratch_bytes(models, replace(limits, pages=most), options) - most * page_bytes
    working += max(growth - scratch_bytes(models, limits, options), 0)
    if (pages := (budget - weight_bytes - working) // page_bytes) < len(limits.groups):
        raise ModelError(
            f"memory={options.memory} gives {budget / 2**30:.2f} GiB, but the weights need "
            f"{weight_bytes / 2**30:.2f} GiB and a step {working / 2**30:.2f} GiB before any KV; "
            "raise memory, or lower max_step_tokens, max_running or max_model_len"
        )
    return pages


def _forward_bytes(model: Decoder, limits: Limits, device: torch.device) -> int:
    hidden, column = model.head.shape[1], limits.step_tokens * model.head.dtype.itemsize
    widths = max(2 * (each.query + 2 * each.kv) * each.dim for each in model.head_shapes)
    for each in model.recurrent_layers[:1]:  # The projection, and it again in float32.
        widths = max(2 * widths, (6 if isinstance(each, Mamba2) else 4) * sum(each.heads.columns))
    by_mlp = ((m.top_k if isinstance(m, MoE) else 1) * (2 * m.inner + hidden) for m in model.mlps)
    widths += max(by_mlp, default=0)
    widths += 6 * sum(each.top_k for each in model.moe_layers)  # The experts chosen, and stacked.
    widths *= 2 if model.fp8_weights else 1  # FP8 copies, and gates that are not fused.
    # A grammar's mask takes copies of its rows' logits, outside the sampler's own buffers.
    logit_rows = max(2 * limits.entries, min(scored_rows_at_once(device), limits.step_tokens))
    return 5 * hidden * column + max(widths * column, 4 * logit_rows * model.vocab_size)
