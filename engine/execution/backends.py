"""Picks the back end for a model, and refuses a model that it cannot run."""

import torch

from rollout.engine.models.layers.decoder import Stack
from rollout.engine.options import Options
from rollout.errors import ModelError
from rollout.kernels.backend import Backend
from rollout.kernels.recurrent import DeltaHeads, MambaHeads
from rollout.kernels.registry import backend_for

_RECURRENT_DIMS = {
    DeltaHeads: (("linear_key_head_dim", (32, 64, 128)), ("linear_value_head_dim", (32, 64, 128))),
    MambaHeads: (("ssm_state_size", (32, 64, 128, 256)), ("mamba_head_dim", (16, 32, 64, 80, 128))),
}


def choose_backend(model: Stack, options: Options) -> Backend:
    check_model(model, options.device, options.dtype, fp8_kv=options.fp8_kv)
    backend = backend_for(options.device, fp8_weights=model.fp8_weights)
    if options.attention != "flashinfer":
        return backend
    if model.heads.latent or any(each.sinks for each in model.attention_layers):
        raise ModelError('attention="flashinfer" takes neither latent attention (MLA) nor sinks')
    if len(model.head_shapes) > 1:
        raise ModelError('attention="flashinfer" needs all layers to have heads of one shape')
    if model.heads.dim not in (64, 128, 256):
        raise ModelError(
            f'attention="flashinfer" needs a head_dim of 64, 128 or 256, not {model.heads.dim}'
        )
    from rollout.kernels.flashinfer import with_flashinfer

    return with_flashinfer(backend, options.dtype, {each.window for each in model.attention_layers})


def for_graphs(backend: Backend) -> Backend:
    """With the same bits, and faster where a few shapes come again and again."""
    from rollout.kernels.triton.gemm.cublas import with_cublas
    from rollout.kernels.triton.gemm.tiling import Card

    return backend if Card.current().is_small else with_cublas(backend)


def check_model(model: Stack, device: torch.device, dtype: torch.dtype, *, fp8_kv: bool) -> None:
    check_kv_dtype(model, fp8_kv=fp8_kv)
    if device.type == "cuda":
        check_for_gpu(model, device, fp8_kv=fp8_kv)
        _check_head_sizes(model, device, dtype)


def check_kv_dtype(model: Stack, *, fp8_kv: bool) -> None:
    if fp8_kv and model.heads.latent:
        raise ModelError('kv_dtype="fp8" is not supported with multi-head latent attention (MLA)')
    if fp8_kv and len(model.head_shapes) > 1:
        raise ModelError('kv_dtype="fp8" is not supported where layers have heads of two shapes')


def _check_head_sizes(model: Stack, device: torch.device, dtype: torch.dtype) -> None:
    """A tile of keys and one of values must fit in a GPU's shared memory."""
    is_roomy = dtype.itemsize == 2 and torch.cuda.get_device_capability(device)[0] == 9
    for heads in model.head_shapes:
        if heads.latent and (heads.latent > 512 or heads.dim - heads.latent > 64):
            raise ModelError("on a GPU kv_lora_rank is at most 512, and qk_rope_head_dim 64")
        if not heads.latent and heads.dim > (512 if is_roomy else 256):
            raise ModelError(
                f"head_dim={heads.dim} is over the limit, which is 512 in 16 bits on a Hopper GPU, "
                "and otherwise 256"
            )


def check_for_gpu(model: Stack, device: torch.device, *, fp8_kv: bool) -> None:
    """The GPU's copy engine reads rows that start at multiples of 16 bytes."""
    lacks_fp8 = torch.cuda.get_device_capability(device) < (8, 9)
    if model.fp8_weights and lacks_fp8:
        raise ModelError(
            f"FP8 weights need an Ada or Hopper GPU or a later one, not a "
            f"{torch.cuda.get_device_name(device)}"
        )
    if fp8_kv and (model.heads.dim % 16 or lacks_fp8):
        raise ModelError(
            'kv_dtype="fp8" needs an Ada or Hopper GPU or a later one, and a head_dim that is a '
            "multiple of 16"
        )
    widths = [("hidden_size", model.width)]
    widths += [pair for each in model.attention_layers for pair in each.widths.items()]
    for name, width in (*widths, *(("intermediate_size", each) for each in model.mlp_widths)):
        if width % 8:
            raise ModelError(f"on a GPU {name} must be a multiple of 8, not {width}")
    for heads in {each.heads for each in model.recurrent_layers}:
        dims = heads.key_dim, heads.value_dim
        for (name, known), dim in zip(_RECURRENT_DIMS[type(heads)], dims, strict=True):
            if dim not in known:
                listed = f"{', '.join(map(str, known[:-1]))} or {known[-1]}"
                raise ModelError(f"on a GPU {name} must be {listed}, not {dim}")
