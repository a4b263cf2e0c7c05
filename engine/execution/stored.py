"""A model's weights as one run of bytes: in a region, or on the host to be copied to one."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rollout.engine.execution.regions import Carver, HostRegion
from rollout.engine.models.layers import Decoder
from rollout.engine.models.registry import build_model
from rollout.errors import ModelError
from rollout.weights.sources import Entries, random_entries
from rollout.weights.store import WeightStore
from rollout.weights.update import Update, UpdateOptions


def declare(config: Any, carver: Carver, dtype: torch.dtype) -> tuple[Decoder, WeightStore]:
    layout = WeightStore(lambda shape: carver.take(shape, dtype))
    return build_model(config, layout), layout


def outline_of(config: Any) -> tuple[Decoder, WeightStore]:
    """The model on the meta device. A config that passes here can be declared anywhere."""
    try:
        return declare(config, Carver(), torch.float32)
    except ModelError:
        raise
    except Exception as error:
        raise ModelError(f"the config has a missing or unusable setting: {error!r}") from error


@dataclass(frozen=True)
class StoredModel:
    config: Any
    data: Tensor  # uint8, as `declare` lays it out from the start of a region.

    @classmethod
    def load(cls, config: Any, entries: Entries | None, dtype: torch.dtype) -> "StoredModel":
        """Without `entries` the weights are random."""
        sizer = Carver()
        declare(config, sizer, dtype)
        region = HostRegion(sizer.size)
        _, layout = declare(config, Carver(region), dtype)
        entries = random_entries(layout, seed=1) if entries is None else entries
        update = Update(layout, UpdateOptions())
        update.check_source(entries)
        with torch.no_grad():
            update.write_source(entries)
        return cls(config, region.data)
