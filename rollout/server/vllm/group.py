"""vLLM's weight group: a bare NCCL communicator, whose first ranks are the trainer's."""

import pickletools
from collections.abc import Iterator

from torch import Tensor

from rollout import RequestError
from rollout.server.group import Group, TensorSpec, nccl_device, tensor_specs
from rollout.server.settings import Settings
from rollout.server.vllm import packing
from rollout.server.vllm.bodies import InitInfo, UpdateInfo

_NCCL_ID_KEY = "broadcast_from/0/0"
_NCCL_ID_BYTES = 128
_FIRST_TO_SPLIT = (0, 35)


class NcclGroup(Group):
    def __init__(self, info: InitInfo, settings: Settings) -> None:
        device = nccl_device(settings, "send a weight_dir")
        super().__init__("vllm", info, device, settings.transfer_timeout)
        self._info, self._release = info, settings.vllm_version
        self._last: dict[int, list[TensorSpec]] = {}  # By the rank that sent them.
        with self._blaming_the_trainer("joining"):
            stored = self._in_time(lambda: self._open_store().get(_NCCL_ID_KEY))
            self._open_nccl(_unique_id(stored)).warm_up()
        # Only now, as the trainer reads the answer once every rank has joined.
        if info.packed and self._release is None:
            self.close()
            raise RequestError(
                "vLLM 0.35 changed how weights are packed, and no request says which way is used: "
                "serve with --vllm-version and the release that the trainer has"
            )

    def specs(self, update: UpdateInfo) -> list[TensorSpec]:
        """Empty lists stand for those of the same sender's last update."""
        if update.src >= self._info.rank_offset:
            raise RequestError(f"src={update.src} is not a trainer's rank, below rank_offset")
        lists = update.names, update.dtype_names, update.shapes
        if any(lists) or update.src not in self._last:
            self._last[update.src] = tensor_specs(*lists)
        return self._last[update.src]

    def receive(
        self, update: UpdateInfo, specs: list[TensorSpec]
    ) -> Iterator[list[tuple[str, Tensor]]]:
        """After each broadcast, the tensors that it has completed."""
        assert self._nccl is not None
        split = self._allocate(0)  # The tensor that the last broadcast ended in.
        for pieces in self._broadcasts(update, [each.nbytes for each in specs]):
            buffer = self._allocate(pieces[-1].offset + pieces[-1].size)
            with self._blaming_the_trainer("a broadcast in"):
                self._nccl.broadcast(buffer, update.src)()
            complete = []
            for index, start, size, offset in pieces:
                spec, data = specs[index], buffer[offset : offset + size]
                if size < spec.nbytes:
                    split = split if start else self._allocate(spec.nbytes)
                    split[start : start + size] = data
                    data = split
                if start + size == spec.nbytes:
                    complete.append(spec.named(data))
            yield complete
            del buffer, data, complete  # Their memory is needed for the next.

    def _broadcasts(self, update: UpdateInfo, sizes: list[int]) -> packing.Broadcasts:
        if not (self._info.packed if update.packed is None else update.packed):
            return packing.unpacked(sizes)
        buffer_bytes = update.packed_buffer_size_bytes or self._info.packed_buffer_size_bytes
        # A sender that names the packing in each update is from before vLLM 0.28.
        if update.packed is None and _numbers(self._release or "0") >= _FIRST_TO_SPLIT:
            return packing.split_tensors(sizes, buffer_bytes)
        return packing.whole_tensors(sizes, buffer_bytes)


def _numbers(release: str) -> tuple[int, ...]:
    return tuple(map(int, release.split(".")))


def _unique_id(pickled: bytes) -> bytes:
    """Lists the pickle's instructions to find the id among their arguments. None is ever run."""
    arguments = (argument for _, argument, _ in pickletools.genops(pickled))
    found = [each for each in arguments if isinstance(each, bytes) and len(each) == _NCCL_ID_BYTES]
    if len(found) != 1:
        raise ValueError(f"the store's {_NCCL_ID_KEY} does not hold an NCCL id")
    return found[0]
