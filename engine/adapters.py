"""The adapters that are loaded: their names, versions and slots, and how one is read in."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from rollout.engine.models.layers import Decoder
from rollout.errors import RequestError, WeightError
from rollout.weights.entry import name_list
from rollout.weights.lora import Lora
from rollout.weights.low_rank import joined_factors
from rollout.weights.names import part_names
from rollout.weights.peft_settings import HOW_TO_MERGE

Joined = Mapping[str, tuple[Tensor, Tensor]]
"""(lora_a, lora_b) on the host, by the name of each weight that an adapter changes."""


@dataclass(eq=False)
class Adapter:
    """It stays one object when its weights are replaced. It changes only between steps."""

    name: str
    slot: int
    version: int = -1
    load: int = 0  # Counts all the engine's loads, so it tells any two sets of weights apart.
    is_loaded: bool = True
    factors: Joined | None = None


class Adapters:
    """Any thread may look one up."""

    def __init__(self, slots: int) -> None:
        self.slots, self._loads = slots, 0
        self.by_name: Mapping[str, Adapter] = {}  # Replaced whole, never changed.

    def find(self, name: object) -> Adapter | None:
        return None if name is None else self.named(name)

    def named(self, name: object) -> Adapter:
        if not isinstance(name, str) or (adapter := self.by_name.get(name)) is None:
            loaded = name_list(self.by_name) or "none"
            raise RequestError(f"no adapter {name!r} is loaded; those loaded are: {loaded}")
        return adapter

    def place(self, name: str) -> Adapter:
        """The adapter of this name, or a new one in a free slot that is not yet listed."""
        if name in self.by_name:
            return self.by_name[name]
        if not (free := set(range(self.slots)) - {each.slot for each in self.by_name.values()}):
            raise WeightError(
                f"there is no room for adapter {name!r}: unload one, or raise "
                f"max_adapters={self.slots}"
            )
        return Adapter(name, min(free))

    def loaded(self, adapter: Adapter, factors: Joined, version: int) -> None:
        self._loads += 1
        adapter.load, adapter.factors, adapter.version = self._loads, factors, version
        self.by_name = {**self.by_name, adapter.name: adapter}

    def remove(self, adapter: Adapter) -> None:
        adapter.is_loaded = False
        self.by_name = {name: each for name, each in self.by_name.items() if each is not adapter}


def join(lora: Lora, model: Decoder, most_rank: int) -> Joined:
    """Checks an adapter against a model, and copies it to the host."""
    specs = [each.weight for each in model.linears]
    shapes = {name: part.shape for spec in specs for name, part in spec.parts.items()}
    if others := lora.keys() - shapes.keys():
        known = (n for s in model.specs for n in (*s.parts, *part_names(s.name, s.shape)))
        if unknown := name_list(others.difference(known)):
            raise WeightError(f"the adapter is for another model: this one has no {unknown}")
        raise WeightError(
            "an adapter may change the projections of attention and of dense MLPs, but not "
            f"{name_list(others)}; {HOW_TO_MERGE}"
        )
    for name, factors in lora.items():
        outputs, inputs = shapes[name]
        for lora_a, lora_b, _ in factors:
            if (*lora_a.shape, *lora_b.shape) != (len(lora_a), inputs, outputs, len(lora_a)):
                given = f"{list(lora_b.shape)} and {list(lora_a.shape)}"
                raise WeightError(f"factors of {given} do not fit {name}, {[outputs, inputs]}")
        if (rank := sum(len(each.lora_a) for each in factors)) > most_rank:
            raise WeightError(f"{name} has rank {rank}, over max_adapter_rank={most_rank}")
    pairs = ((spec.name, joined_factors(spec, lora, spec.dtype)) for spec in specs)
    return {name: (pair[0].cpu(), pair[1].cpu()) for name, pair in pairs if pair}
