"""One weight update: what it may write, what it has written, and what is left if it fails."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from rollout import checks
from rollout.errors import WeightError
from rollout.weights.entry import Entry, as_rows, name_list, row_count
from rollout.weights.sources import Entries
from rollout.weights.store import WeightStore

Manifest = Sequence[tuple[str, tuple[int, ...]]]


@dataclass(frozen=True)
class UpdateOptions:
    version: int | None = None
    partial: bool = False
    in_flight: str = "recompute"

    def __post_init__(self) -> None:
        checks.choice("in_flight", self.in_flight, ("recompute", "keep_kv"), WeightError)
        self.__dict__["partial"] = checks.flag("partial", self.partial, WeightError)
        if self.version is not None:
            self.__dict__["version"] = checks.integer("version", self.version, 0, WeightError)
            if self.version >= 2**63:
                raise WeightError(f"version must be under 2**63, not {self.version}")


class Update:
    """Copies tensors in place, on the caller's thread and stream, whole or some rows at a time."""

    def __init__(self, store: WeightStore, options: UpdateOptions, old_version: int = 0) -> None:
        self.version = old_version + 1 if options.version is None else options.version
        self._store = store
        self._partial = options.partial
        self._rows_written: dict[str, int] = {}
        self._held: dict[str, Tensor] = {}  # The first rows of an FP8 block, until the rest come.
        self._writer: dict[str, str] = {}  # By target. Of tied names, the first to come writes.

    @property
    def has_written(self) -> bool:
        return bool(self._writer)

    @property
    def complete_targets(self) -> set[str]:
        written, shape = self._rows_written.items(), self._store.shape
        whole = {name for name, rows in written if rows == row_count(shape(name) or ())}
        return {target for target, name in self._writer.items() if name in whole}

    def check(self, manifest: Manifest, *, whole: bool) -> None:
        """Refuses unknown, repeated and misshapen names, and if `whole`, missing ones."""
        store, unknown, misshapen = self._store, [], []
        for name, shape in manifest:
            if (wanted := store.shape(name)) is None:
                unknown.append(name)
            elif shape != wanted:
                misshapen.append(f"{name} is {list(shape)}, not {list(wanted)}")
        # A tied name may come beside its leader, so here it counts as a target of its own.
        parts = (store.covered(name) if name in store.fused else [name] for name, _ in manifest)
        counts = Counter(each for some in parts for each in some)
        twice = [name for name, count in counts.items() if count > 1 or self._has_come(name)]
        missing: Iterable[str] = ()
        if whole and not self._partial:
            missing = store.targets.keys() - {store.ties.get(name, name) for name in counts}
        _refuse(
            {
                "unknown names": unknown,
                "wrong shapes": misshapen,
                "names given twice": twice,
                _MISSING: list(missing),
            }
        )

    def check_source(self, entries: Entries, *, may_gather: bool = True) -> None:
        """Refuses all that can be known without consuming the source."""
        if isinstance(entries, list):
            self.check([(entry.name, entry.shape) for entry in entries], whole=True)
            check_ties(entries, self._store.ties, self._store.dtype, may_gather=may_gather)

    def write_source(self, entries: Entries) -> None:
        for entry in entries:
            self.check([(entry.name, entry.shape)], whole=False)
            self.write(entry.name, entry.load())

    def accepts_rows(self, name: str, shape: tuple[int, ...], first: int, count: int) -> bool:
        """Whether these are the next rows that `write` would put in place."""
        is_next = first == self._rows_written.get(name, 0)
        return is_next and shape == self._store.shape(name) and first + count <= row_count(shape)

    def write(self, name: str, rows: Tensor) -> None:
        """Writes the next rows of a tensor that `check` has accepted."""
        first, rows = self._rows_written.get(name, 0), as_rows(rows)
        if first == 0:
            for target in self._store.covered(name):
                self._writer.setdefault(target, name)
        if (writer := self._writer.get(self._store.ties.get(name, name), name)) == name:
            self._write_whole_blocks(name, first, rows)
        elif not same_values(self._store.read(name)[first : first + len(rows)], rows):
            self._rows_written.clear()  # Neither copy can be trusted, nor can what came with them.
            raise _tie_error(writer, name)
        self._rows_written[name] = first + len(rows)

    def check_complete(self) -> None:
        needed = self._writer.keys() if self._partial else self._store.targets.keys()
        _refuse({_MISSING: list(needed - self.complete_targets)})

    def missing_after_failure(self) -> frozenset[str]:
        """The names that must be written before the weights are all of one version again."""
        names = frozenset(self._store.targets)
        return names - self.complete_targets or names

    def _write_whole_blocks(self, name: str, first: int, rows: Tensor) -> None:
        if (held := self._held.pop(name, None)) is not None:
            first, rows = first - len(held), torch.cat((held, rows))
        if (count := self._store.writable_rows(name, first + len(rows)) - first) < len(rows):
            rows, self._held[name] = rows[:count], rows[count:].clone()
        self._store.write(name, first, rows)

    def _has_come(self, name: str) -> bool:
        return name in self._rows_written or self._writer.get(name) in self._store.fused


def check_ties(
    entries: list[Entry], ties: Mapping[str, str], dtype: torch.dtype, *, may_gather: bool
) -> None:
    """Tied tensors that are both given must be equal once rounded to the engine's dtype.

    Where other ranks expect no gather yet, sharded ones are compared only as they are written.
    """
    by_name = {entry.name: entry for entry in entries if may_gather or not entry.collective}
    for name, leader in ties.items():
        both_given = name in by_name and leader in by_name
        if both_given and not same_values(by_name[leader].load().to(dtype), by_name[name].load()):
            raise _tie_error(leader, name)


_MISSING = "missing names (an update of only some tensors needs partial=True)"


def same_values(stored: Tensor, other: Tensor) -> bool:
    """Whether `other` rounds to `stored`."""
    if stored.shape != other.shape:
        return False
    other = other.to(stored)
    return torch.equal(stored, other) or torch.allclose(stored, other, 0, 0, equal_nan=True)


def _tie_error(first: str, second: str) -> WeightError:
    return WeightError(
        f"{first} and {second} are tied in this engine, but their values differ; to keep both, "
        "set tie_word_embeddings=False in the config of these weights and build the Engine on them"
    )


def _refuse(problems: dict[str, list[str]]) -> None:
    found = [f"{kind}: {name_list(names)}" for kind, names in problems.items() if names]
    if any("lora_" in name for name in problems.get("unknown names", ())):
        found.append("to have adapters merged, pass the PEFT model itself rather than its tensors")
    if found:
        raise WeightError("the weights do not fit the model; " + "; ".join(found))
