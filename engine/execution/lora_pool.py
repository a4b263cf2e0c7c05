"""The adapters on the device: a slot for each, beside every linear layer.

They lie in the KV region, and come back from the host when it wakes. So they outlast any sleep.
"""

from rollout.engine.adapters import Joined
from rollout.engine.execution.regions import Carver
from rollout.engine.models.layers import Decoder
from rollout.engine.options import Options
from rollout.engine.parallel.group import TPGroup
from rollout.kernels.layout import LowRank
from rollout.weights.low_rank import padded_rank


class LoraPool:
    def __init__(self, carver: Carver, model: Decoder, options: Options, group: TPGroup) -> None:
        tp_rank, tp_size = group.rank, group.size
        self.slots = slots = options.max_adapters
        self.by_linear: dict[str, LowRank] = {}  # By the name of its weight.
        specs = [each.weight for each in model.linears]
        self._rows = {spec.name: spec.rank_rows(tp_rank, tp_size) for spec in specs if tp_size > 1}
        for spec in specs:
            outputs, inputs = spec.rank_shape(tp_size)
            rank = padded_rank(len(spec.parts) * options.max_adapter_rank)
            down = carver.take((slots, rank, inputs), options.dtype)
            up = carver.take((slots, outputs, rank), options.dtype)
            self.by_linear[spec.name] = LowRank(down, up, [0] * slots)
        self._stored: dict[int, Joined] = {}

    def store(self, slot: int, joined: Joined | None, *, is_awake: bool) -> None:
        """No step may be in flight."""
        self._stored.pop(slot, None)
        if joined is not None:
            self._stored[slot] = joined
            if is_awake:
                self._send(slot)

    def restore(self) -> None:
        for slot in self._stored:
            self._send(slot)

    def _send(self, slot: int) -> None:
        for name, (downs, ups, ranks) in self.by_linear.items():
            downs[slot].zero_(), ups[slot].zero_()
            ranks[slot] = 0
            if name in self._stored[slot]:
                down, up = self._stored[slot][name]
                ranks[slot], rows = len(down), self._rows.get(name, slice(None))
                downs[slot, : len(down)], ups[slot, :, : len(down)] = down, up[rows]
