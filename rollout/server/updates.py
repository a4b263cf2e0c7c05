"""Makes one update of the buckets that come in many calls.

They are written within one of the engine's update transactions, on a thread of its own. So it is
the engine that stands still meanwhile, compares tied tensors and finds what is missing.
"""

import logging
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from typing import Any, Literal

from torch import Tensor

from rollout import Engine, RolloutError, TransferError
from rollout.weights.sources import read_source
from rollout.weights.update import Update, UpdateOptions

Pairs = Iterable[tuple[str, Tensor]]
_log = logging.getLogger("rollout")


@dataclass
class _Series:
    version: int | None
    buckets: "SimpleQueue[tuple[Pairs, Future[None]] | None]" = field(default_factory=SimpleQueue)

    def write(self, update: Update, timeout: float) -> None:
        """Any bucket may be the first to name the version."""
        try:
            while (item := self.buckets.get(timeout=timeout)) is not None:
                update.write_source(read_source(iter(item[0])))
                item[1].set_result(None)
                del item  # Its memory is needed for the next.
        except Empty:
            _log.warning("a weight update ends here, as no bucket came for %g s", timeout)
        if self.version is not None:
            update.version = self.version


class Updates:
    """One thread at a time may call it."""

    def __init__(self, engine: Engine, timeout: float) -> None:
        self._engine, self._timeout = engine, timeout
        self._writer = ThreadPoolExecutor(1, "rollout-update")
        self._open: tuple[_Series, Future[None]] | None = None
        self.in_flight: Literal["recompute", "keep_kv"] = "recompute"
        self.failure: str | None = None  # Why the weights are incomplete, if an update is to blame.

    def apply(self, source: Pairs | str, version: int | None) -> None:
        """An update with every tensor."""
        self._attempt(
            lambda: self._engine.update_weights(source, version=version, in_flight=self.in_flight)
        )

    def _attempt(self, update: Callable[[], object]) -> None:
        try:
            update()
        except Exception as error:
            _log.warning("a weight update failed: %s", error)
            if self._engine.stats()["missing_weights"]:
                self.failure = f"the weights are incomplete, so send them all again: {error}"
            raise
        self.failure = None

    def relabel(self, version: int) -> None:
        if version != self._engine.version:
            self._engine.update_weights([], version=version, partial=True, in_flight=self.in_flight)

    def add(self, bucket: Pairs, version: int | None) -> None:
        """Returns once the bucket is written. One of another version begins another update."""
        if self._open and version is not None and self._open[0].version not in (None, version):
            self.give_way()
        if self._open is None:
            series = _Series(version)
            self._open = series, self._writer.submit(self._write, series)
        series, outcome = self._open
        if version is not None:
            series.version = version
        written: Future[Any] = Future()
        series.buckets.put((bucket, written))
        wait([written, outcome], return_when=FIRST_COMPLETED)
        if not written.done():
            self.finish()
            raise TransferError(f"this bucket came over {self._timeout:g} s after the last")

    def finish(self) -> None:
        """Ends the open update, if there is one. It fails unless every tensor has come."""
        if self._open is not None:
            (series, outcome), self._open = self._open, None
            series.buckets.put(None)
            outcome.result()

    def give_way(self) -> None:
        """The same for a call that needs the engine, and is not at fault if the update fails."""
        with suppress(RolloutError):
            self.finish()

    def close(self) -> None:
        self.give_way()
        self._writer.shutdown()

    def _write(self, series: _Series) -> None:
        options, write = UpdateOptions(in_flight=self.in_flight), series.write
        self._attempt(
            lambda: self._engine._lifecycle.update(options, lambda u: write(u, self._timeout))
        )
