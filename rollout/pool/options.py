"""A pool's options, checked as far as they can be without a replica."""

import inspect
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from rollout import checks
from rollout.api import Engine
from rollout.errors import ModelError, RequestError
from rollout.weights.transfer.transports.registry import TRANSPORTS


@dataclass(frozen=True)
class PoolOptions:
    replicas: int
    gpus_per_replica: float | None
    cpus_per_replica: float
    placement_group: Any
    bundles: Iterable[int] | None
    transport: str
    timeout: float
    engine: Mapping[str, Any]  # Every option of `Engine`, with its default unless it was given.

    def __post_init__(self) -> None:
        try:
            self._check()
        except RequestError as error:
            raise ModelError(str(error)) from None

    def gpus(self, *, cluster_has_any: bool) -> float:
        """What each replica asks for. With none it runs on the CPU."""
        if self.gpus_per_replica is not None:
            return self.gpus_per_replica
        device = str(self.engine["device"])
        on_gpus = device == "cuda" or (device == "auto" and cluster_has_any)
        return self.engine["tensor_parallel"] if on_gpus else 0

    def bundle(self, slot: int) -> int:
        """To Ray, -1 is any that has room."""
        return -1 if self.bundles is None else list(self.bundles)[slot]

    def _check(self) -> None:
        engine, gpus = self.engine, self.gpus_per_replica
        self.__dict__.update(
            replicas=checks.integer("replicas", self.replicas, 1),
            gpus_per_replica=None if gpus is None else checks.number("gpus_per_replica", gpus, 0),
            cpus_per_replica=checks.number("cpus_per_replica", self.cpus_per_replica, 0),
            transport=checks.choice("transport", self.transport, ("auto", *TRANSPORTS)),
            timeout=checks.number("timeout", self.timeout, 1, 86_400),
        )
        checks.choice("load", engine["load"], ("checkpoint", "random", "empty"))
        checks.integer("seed", engine["seed"])
        checks.integer("max_adapters", engine["max_adapters"], 0)
        checks.integer("tensor_parallel", engine["tensor_parallel"], 1)
        if (device := str(engine["device"])) not in ("auto", "cpu", "cuda"):
            raise RequestError(
                f'Ray chooses each replica\'s GPU, so device is "auto", "cpu" or "cuda", not '
                f"{device!r}; to choose for it, pass a placement_group"
            )
        if gpus is not None and device == ("cpu" if gpus else "cuda"):
            raise RequestError(f"gpus_per_replica={gpus} contradicts device={device!r}")
        if self.bundles is not None:
            self._check_bundles()

    def _check_bundles(self) -> None:
        if self.placement_group is None:
            raise RequestError("bundles are indexes into a placement_group, and there is none")
        given = self.bundles if isinstance(self.bundles, Iterable) else ()
        bundles = self.__dict__["bundles"] = [checks.integer("a bundle", n, 0) for n in given]
        if len(bundles) != self.replicas:
            raise RequestError(f"bundles must list one for each of the {self.replicas} replicas")


def engine_options(given: Mapping[str, Any]) -> dict[str, Any]:
    """Adds the defaults. An unknown name is a `TypeError`, as it is to `Engine`."""
    bound = inspect.signature(Engine.__init__).bind(None, None, **given)
    bound.apply_defaults()
    return bound.kwargs
