"""What verl's rollout config and model config mean to the engine."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch
import verl
from verl.utils.device import get_device_name

from rollout.engine.options import resolve_dtype
from rollout.errors import ModelError

_TESTED = "0.9"
ALIGNED_DTYPE = "rollout_aligned_dtype"
"""The aligned engine notes its dtype under this name on `hf_config`, for `check_alignment`."""

LOGPROB_MODES = {"processed_logprobs": "filtered", "raw_logprobs": "raw", "tempered": "tempered"}


def refuse(who: str, settings: Mapping[str, object]) -> None:
    """Names each setting whose value here is true."""
    if names := [name for name, is_set in settings.items() if is_set]:
        raise ModelError(f"{who} does not support {'; '.join(names)}")


def check_rollout(config: Any, model: Any) -> None:
    if not verl.__version__.startswith(f"{_TESTED}."):
        warnings.warn(f"verl {verl.__version__} is untested; {_TESTED} is tested", stacklevel=2)
    sizes = "data_parallel_size", "pipeline_model_parallel_size", "expert_parallel_size"
    mode, is_separate = config.logprobs_mode, config.checkpoint_engine.backend != "naive"
    unsupported = {
        **{f"rollout.{name} above 1": config[name] > 1 for name in sizes},
        "rollout.quantization other than fp8": config.quantization not in (None, "fp8"),
        "rollout.layer_name_map": config.layer_name_map,
        **{
            f"rollout.{name}.enable": (config[name] or {}).get("enable")
            for name in ("profiler", "prometheus", "qat")
        },
        "model.mtp.enable_rollout": config.mtp and config.mtp.enable and config.mtp.enable_rollout,
        f"rollout.logprobs_mode={mode}, but only {', '.join(LOGPROB_MODES)}": (
            mode not in LOGPROB_MODES
        ),
        "LoRA on separate rollout GPUs without model.lora.merge=True, as verl then sends only the "
        "base model": is_separate and adapter_rank(model),
    }
    refuse("rollout.name=rollout", unsupported)


def check_alignment(config: Any, model: Any) -> None:
    """Only the trainer's process knows whether its engine is the aligned one."""
    if (dtype := getattr(model.hf_config, ALIGNED_DTYPE, None)) is None:
        return
    own, cpu = _own_options(config), torch.device("cpu")
    sampled_in = own.get("dtype", config.dtype)
    differences = {
        f"rollout.dtype={sampled_in} beside a mixed_precision.param_dtype of {dtype}": (
            resolve_dtype(sampled_in, cpu) != resolve_dtype(dtype, cpu)
        ),
        "rollout.quantization": config.quantization,
        "engine_kwargs.rollout.weight_dtype": own.get("weight_dtype", "auto") != "auto",
        "engine_kwargs.rollout.kv_dtype": own.get("kv_dtype", "auto") != "auto",
        "engine_kwargs.rollout.vocab_limit": own.get("vocab_limit"),
    }
    refuse("the aligned engine", differences)
    is_filtered = config.top_k > 0 or config.top_p < 1
    reported = LOGPROB_MODES[config.logprobs_mode]
    if (reported == "filtered" and is_filtered) or (reported == "raw" and config.temperature != 1):
        warnings.warn(
            f"with these sampling settings, rollout.logprobs_mode={config.logprobs_mode} reports "
            "another distribution than the trainer's, so the gap is not 0; with "
            "rollout.logprobs_mode=tempered it is",
            stacklevel=2,
        )


def adapter_rank(model: Any) -> int:
    """0 without LoRA, or if it arrives merged."""
    return 0 if model.lora.get("merge") else int(model.lora_rank or model.lora.get("rank", 0))


def engine_options(config: Any, model: Any, *, is_standalone: bool) -> dict[str, Any]:
    options = {
        "tokenizer": model.tokenizer,
        "device": get_device_name(),
        "tensor_parallel": config.tensor_model_parallel_size,
        "dtype": config.dtype,
        "weight_dtype": config.quantization or "auto",
        "max_model_len": config.max_model_len,
        "max_running": config.max_num_seqs,
        "max_step_tokens": config.max_num_batched_tokens,
        "prefix_cache": config.enable_prefix_caching,
        "cuda_graphs": not config.enforce_eager,
    }
    if rank := adapter_rank(model):
        options |= {"max_adapters": 1, "max_adapter_rank": rank}
    if options["device"] == "cuda":
        share = config.standalone_gpu_memory_utilization if is_standalone else None
        total = torch.cuda.get_device_properties(0).total_memory
        options["memory"] = int((share or config.gpu_memory_utilization) * total)
    return options | _own_options(config)


def _own_options(config: Any) -> dict[str, Any]:
    return dict(config.engine_kwargs.get("rollout") or {})
