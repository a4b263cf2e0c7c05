"""Sends weights to replicas, by the transports that reach them."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from concurrent.futures import wait
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rollout.errors import TransferError
from rollout.pool.handle import ReplicaHandle
from rollout.pool.messages import ReplicaInfo
from rollout.threads import in_background
from rollout.weights.transfer.sender import WeightSender
from rollout.weights.transfer.transports.identity import DeviceIdentity

_POLL_SECONDS = 0.1


class Route(NamedTuple):
    transport: Any
    addresses: tuple[str, ...]


def routes(replicas: Iterable[ReplicaInfo], own_gpu: str | None, transport: str) -> list[Route]:
    """One, unless GPUs are shared: NCCL refuses two ranks on one, the sender's included."""
    groups: defaultdict[tuple[str, int], list[str]] = defaultdict(list)
    seen: Counter[str] = Counter()
    for each in replicas:
        chosen, turn = transport, 0
        if transport == "auto":
            chosen = "ipc" if each.gpu == own_gpu else "nccl"
            chosen = chosen if each.gpu and own_gpu else "gloo"
        if chosen == "nccl" and each.gpu:
            turn = seen[each.gpu]
            seen[each.gpu] += 1
        groups[chosen, turn].append(each.address)
    return [Route(chosen, tuple(addresses)) for (chosen, _), addresses in groups.items()]


class Broadcaster:
    """Keeps its connections for as long as it sends to the same replicas."""

    def __init__(
        self, transport: str, device: torch.device | None, secret: str, timeout: float
    ) -> None:
        self._transport, self._device = transport, device
        self._secret, self._timeout = secret, timeout
        self._gpu = DeviceIdentity.of(device).gpu if device else None
        self._senders: dict[Route, WeightSender] = {}

    def send(
        self,
        replicas: Collection[ReplicaHandle],
        tensors: Mapping[str, Tensor],
        version: int,
        in_flight: Any = "recompute",
    ) -> None:
        wanted = routes([each.info for each in replicas], self._gpu, self._transport)
        for route in self._senders.keys() - wanted:
            self._senders.pop(route).close()
        for route in wanted:
            if route not in self._senders:
                self._senders[route] = self._connect(route, replicas)
            try:
                self._senders[route].send(
                    tensors, version=version, partial=True, in_flight=in_flight
                )
            except BaseException:
                self._senders.pop(route).close()
                raise

    def close(self) -> None:
        while self._senders:
            self._senders.popitem()[1].close()

    def _connect(self, route: Route, replicas: Collection[ReplicaHandle]) -> WeightSender:
        """A sender cannot tell a replica that died before it connected from one that is slow."""
        device = None if route.transport == "gloo" else self._device
        terms: Any = {"device": device, "timeout": self._timeout, "secret": self._secret}
        made = in_background(
            lambda: WeightSender(route.addresses, transport=route.transport, **terms)
        )
        try:
            while not wait([made], _POLL_SECONDS).done:
                if losses := [each.loss for each in replicas if each.loss]:
                    raise TransferError(f"a replica was lost: {losses[0]}")
        except BaseException:
            made.add_done_callback(lambda _: None if made.exception() else made.result().close())
            raise
        return made.result()
