"""Makes one update of the buckets that come in many calls.

They are written within one of the engine's update transactions, on a thread of its own. So it is
the engine that stands still meanwhile, compares tied tensors and finds what is missing.
"""

import logging
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from typing import Any, Literal

from torch import Tensor

from rollout import Engine, RolloutError, TransferError, WeightError
from rollout.server.group import TensorSpec
from rollout.weights.names import is_used, plain_name
from rollout.weights.sources import read_source
from rollout.weights.update import Update, UpdateOptions

Pairs = Iterable[tuple[str, Tensor]]
Version = int | str
"""The engine's own number, or a label, which stands for the number after the last."""
_MOST_LABELS = 4096
_log = logging.getLogger("rollout")


@dataclass
class _Series:
    version: Version | None
    buckets: "SimpleQueue[tuple[Pairs, Future[None]] | None]" = field(default_factory=SimpleQueue)

    def write(self, update: Update, timeout: float) -> None:
        try:
            while (item := self.buckets.get(timeout=timeout)) is not None:
                update.write_source(read_source(iter(item[0])))
                item[1].set_result(None)
                del item  # Its memory is needed for the next.
        except Empty:
            _log.warning("a weight update ends here, as no bucket came for %g s", timeout)


class Updates:
    """One thread at a time may call it."""

    def __init__(self, engine: Engine, timeout: float) -> None:
        self._engine, self._timeout = engine, timeout
        self._writer = ThreadPoolExecutor(1, "rollout-update")
        self._open: tuple[_Series, Future[None]] | None = None
        self.in_flight: Literal["recompute", "keep_kv"] = "recompute"
        self.failure: str | None = None  # Why the weights are incomplete, if an update is to blame.
        self._labels: Mapping[int, str] = {}  # Replaced whole, never changed.

    def label(self, number: int | None = None) -> str:
        """What the trainer calls this version, or the present one. Any thread may call it."""
        number = self._engine.version if number is None else number
        return self._labels.get(number, str(number))

    def apply(self, source: Pairs | str, version: Version | None) -> None:
        """An update with every tensor."""
        with self._attempt():
            self._update(source, version, partial=False)

    def _update(self, source: Pairs | str, version: Version | None, *, partial: bool) -> None:
        with self._keeping_labels_on_failure():
            self._engine.update_weights(
                source, version=self._number(version), partial=partial, in_flight=self.in_flight
            )

    def _number(self, version: Version | None) -> int:
        """Notes the label now, as the first token may come before the update returns."""
        number = version if isinstance(version, int) else self._engine.version + 1
        others = [pair for pair in self._labels.items() if pair[0] != number]
        own = [(number, version)] if isinstance(version, str) else []
        self._labels = dict((others + own)[-_MOST_LABELS:])
        return number

    @contextmanager
    def _keeping_labels_on_failure(self) -> Iterator[None]:
        before = self._labels
        try:
            yield
        except Exception:
            self._labels = before
            raise

    @contextmanager
    def _attempt(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            _log.warning("a weight update failed: %s", error)
            if self._engine.stats()["missing_weights"]:
                self.failure = f"the weights are incomplete, so send them all again: {error}"
            raise
        self.failure = None

    def relabel(self, version: Version) -> None:
        if str(version) != self.label():
            self._update([], version, partial=True)

    def check(self, specs: list[TensorSpec]) -> None:
        """Refuses tensors that do not fit the model, before any is written."""
        if others := [each for each in specs if not each.dtype.is_floating_point]:
            raise WeightError(f"{others[0].name} is {others[0].dtype}; weights are floats")
        manifest = [(plain_name(each.name), each.shape) for each in specs]
        update = Update(self._engine._lifecycle.store, UpdateOptions())
        update.check([each for each in manifest if is_used(each[0])], whole=False)

    def add(self, bucket: Pairs, version: Version | None) -> None:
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

    def finish(self, version: Version | None = None) -> None:
        """Ends the open update, if there is one. It fails unless every tensor has come."""
        if self._open is not None:
            (series, outcome), self._open = self._open, None
            if version is not None:
                series.version = version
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
        def write(update: Update) -> None:
            series.write(update, self._timeout)
            update.version = self._number(series.version)  # Any call may be the first to name it.

        with self._attempt(), self._keeping_labels_on_failure():
            self._engine._lifecycle.update(UpdateOptions(in_flight=self.in_flight), write)
