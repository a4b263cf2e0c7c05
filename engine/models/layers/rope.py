"""RoPE's frequencies for each supported kind of scaling, and the table that kernels read."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollout.errors import ModelError


@dataclass(frozen=True)
class RoPE:
    """Layers whose RoPEs are equal share one table."""

    frequencies: tuple[float, ...]  # dim / 2 float32 values, in radians per position
    max_positions: int | None
    magnitude: float

    def table(self, positions: int) -> Tensor:
        """float32 [positions, dim]: cosines, then sines. Angles are float32, as in training."""
        steps = np.arange(positions, dtype=np.float32)
        angles = np.outer(steps, np.array(self.frequencies, np.float32)).astype(np.float64)
        table = np.hstack((np.cos(angles), np.sin(angles))) * self.magnitude
        return torch.from_numpy(table.astype(np.float32))


def no_rope(dim: int) -> RoPE:
    """For a layer with no positional encoding (NoPE). Its angles of 0 change no bit."""
    return RoPE((0.0,) * (dim // 2), None, 1.0)


def rope_from(settings: Mapping[str, Any], dim: int, reach: int, scaling: float | None) -> RoPE:
    """`settings` is a config's `rope_parameters`, and `reach` its `max_position_embeddings`."""
    share, kind = settings.get("partial_rotary_factor"), settings.get("rope_type", "default")
    if share not in (None, 1) and kind != "proportional":
        raise ModelError(f"partial_rotary_factor={share} is not supported")
    if dim % 2:
        raise ModelError(f"head_dim={dim} is odd, so it cannot be rotated in pairs")
    plain = 1 / settings["rope_theta"] ** (torch.arange(0, dim, 2, dtype=torch.float32) / dim)
    magnitude = 1.0
    match kind:
        case "default":
            frequencies = plain
        case "linear":
            frequencies = plain / settings["factor"]
        case "proportional":  # Only the fastest pairs turn.
            frequencies = plain / settings.get("factor", 1)
            frequencies[int((1 if share is None else share) * dim // 2) :] = 0
        case "llama3":
            frequencies = _llama3(plain, settings)
        case "yarn":
            frequencies, reach, magnitude = _yarn(plain, settings, reach)
        case "longrope":
            frequencies, reach, magnitude = _longrope(plain, settings, reach)
        case _:
            known = "default, linear, proportional, llama3, yarn and longrope"
            raise ModelError(f"rope_type={kind!r} is not supported; {known} are")
    if scaling is not None:  # The kernels scale scores by dim ** -0.5. Q and K each take the rest.
        magnitude *= (scaling * dim**0.5) ** 0.5
    return RoPE(tuple(frequencies.tolist()), reach, magnitude)


def yarn_gain(factor: float, strength: float) -> float:
    """How much longer YaRN makes queries and keys, where it stretches the context by `factor`."""
    return 1 + 0.1 * strength * math.log(max(factor, 1))


def _blend(plain: Tensor, factor: float, slowed_share: Tensor) -> Tensor:
    share = slowed_share.clamp(0, 1)
    return plain / factor * share + plain * (1 - share)


def _llama3(plain: Tensor, settings: Mapping[str, Any]) -> Tensor:
    """Slows the pairs that turn few times over the original context."""
    turns = plain * (settings["original_max_position_embeddings"] / math.tau)
    few, many = settings["low_freq_factor"], settings["high_freq_factor"]
    slowed = (many - turns) / (many - few) if many > few else (turns < few).float()
    return _blend(plain, settings["factor"], slowed)


def _longrope(plain: Tensor, settings: Mapping[str, Any], reach: int) -> tuple[Tensor, int, float]:
    """Within the original context only. One token more changes the rotation of all before it."""
    original = settings["original_max_position_embeddings"]
    factor = settings.get("factor") or reach / original
    magnitude = settings.get("attention_factor") or (1 + math.log(max(factor, 1), original)) ** 0.5
    slowed = plain / torch.tensor(settings["short_factor"], dtype=torch.float32)
    return slowed, min(original, reach), magnitude


def _yarn(plain: Tensor, settings: Mapping[str, Any], reach: int) -> tuple[Tensor, int, float]:
    """YaRN: as `_llama3`, with a ramp over the pairs' indexes, and larger attention scores."""
    original = settings["original_max_position_embeddings"]
    factor = settings.get("factor") or reach / original

    def pair_that_turns(times: float) -> float:
        return len(plain) * math.log(original / (times * math.tau), settings["rope_theta"])

    first = pair_that_turns(settings.get("beta_fast") or 32)
    last = pair_that_turns(settings.get("beta_slow") or 1)
    if settings.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * len(plain) - 1)
    slowed = (torch.arange(len(plain), dtype=torch.float32) - first) / (last - first or 1e-3)

    gain = partial(yarn_gain, factor)
    magnitude = settings.get("attention_factor")
    if magnitude is None:
        above, below = settings.get("mscale"), settings.get("mscale_all_dim")
        magnitude = gain(above) / gain(below) if above and below else gain(1)
    return _blend(plain, factor, slowed), max(reach, int(original * factor)), magnitude
