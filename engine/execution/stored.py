"""A model's weights on the host, as one run of bytes that can be copied to a region."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from rollout.engine.execution.regions import Carver, HostRegion
from rollout.engine.models.heads import Head
from rollout.engine.models.layers import Decoder
from rollout.weights.sources import Entries, random_entries
from rollout.weights.spec import WeightSpec
from rollout.weights.store import WeightStore
from rollout.weights.update import Update, UpdateOptions


def host_store(specs: Sequence[WeightSpec]) -> tuple[HostRegion, WeightStore]:
    WeightStore(specs, (sizer := Carver()).take)
    region = HostRegion(sizer.size)
    return region, WeightStore(specs, Carver(region).take)


@dataclass(frozen=True)
class StoredModel:
    model: Decoder | Head
    data: Tensor  # uint8, as a `WeightStore` lays it out from the start of a region.

    @classmethod
    def load(cls, model: Decoder | Head, entries: Entries | None) -> "StoredModel":
        """Without `entries` the weights are random."""
        region, store = host_store(model.specs)
        entries = random_entries(store, seed=1) if entries is None else entries
        update = Update(store, UpdateOptions())
        update.check_source(entries)
        with torch.no_grad():
            update.write_source(entries)
        update.check_complete()
        return cls(model, region.data)
