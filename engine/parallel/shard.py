"""One rank's part of a model, and the tensor-parallel sizes that are refused.

Every projection is cut by its outputs, and attention by its heads. So no sum is ever split, and
each number is computed as one device would. Each `WeightSpec` says which rows a rank holds.
"""

from typing import Any

import torch

from rollout.engine.models.layers import Decoder
from rollout.engine.models.registry import build_model
from rollout.errors import ModelError
from rollout.kernels.registry import backend_for


def build_shard(
    config: Any, dtype: torch.dtype, size: int, *, fp8_weights: bool = False
) -> Decoder:
    """With fewer KV heads than ranks, ranks share one."""
    model, problems = build_model(config, dtype, size, fp8_weights=fp8_weights), []
    if config.num_attention_heads % size:
        problems.append(f"the {config.num_attention_heads} attention heads")
    kv_heads = sorted({each.all_kv_heads for each in model.attention_layers})
    problems += [f"the {kv} KV heads" for kv in kv_heads if kv % size and size % kv]
    widths = {("hidden_size", config.hidden_size)}
    widths |= {("intermediate_size", each) for each in model.mlp_widths}
    problems += [f"{name}={n} in multiples of 8" for name, n in sorted(widths) if n % (8 * size)]
    if problems and size > 1:
        raise ModelError(f"tensor_parallel={size} cannot share out {' or '.join(problems)}")
    return model


def check_cpu_products(model: Decoder, rank: int, size: int) -> None:
    """A BLAS library picks its kernel by shape, so a shard could be summed in another order."""
    multiply, generator = backend_for(torch.device("cpu")).logits, torch.Generator()
    experts = (spec for each in model.moe_layers for spec in (each.experts.up, each.experts.down))
    sharded = *(each.weight for each in model.linears), *experts
    for spec in {each.shape: each for each in sharded}.values():
        (height, depth), rows = spec.shape[-2:], spec.rank_rows(rank, size)
        height, depth = (depth, height) if spec.by_columns else (height, depth)
        both = torch.randn(1 + height, depth, generator=generator, dtype=torch.float32)
        x, weight = both[:1], both[1:]
        if not torch.equal(multiply(x, weight)[:, rows], multiply(x, weight[rows])):
            raise ModelError(
                f"with tensor_parallel={size} this CPU would change the bits of products "
                f"with a weight of {[height, depth]}; use another size"
            )
