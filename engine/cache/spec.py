"""What each layer keeps of past tokens, and how layers are grouped to share one pool of pages."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from rollout.errors import ModelError

if TYPE_CHECKING:
    from rollout.kernels.layout import Heads

_MOST_GROUPS = 8  # The host builds a block table and a slot mapping for each, every step.


class Prefix(NamedTuple):
    """A recurrent state's tokens, as the key of their last full tile and the ids after it."""

    tile_key: bytes
    tail: bytes

    @property
    def page_key(self) -> bytes:
        """Under which the page with the tail's KV is published."""
        return self.tile_key.ljust(17, b"-") + self.tail


@dataclass(frozen=True)
class CacheSpec:
    """The keys and values of every token, or with a sliding window of the last so many."""

    heads: "Heads"
    window: int | None


def page_shares(shapes: Sequence["Heads"]) -> dict["Heads", int]:
    """For each shape, the largest first: how many of its pages would fit in one of the pool's.

    The pool's pages are made for the largest. Any other uses the first such share of each.
    """
    widths = {each: each.kv * each.dim for each in shapes}
    most = max(widths.values())
    if any(most % width for width in widths.values()):
        sizes = " and ".join(f"{each.kv} of {each.dim}" for each in widths)
        raise ModelError(f"layers with KV heads of {sizes} dimensions cannot share one KV pool")
    return {each: most // widths[each] for each in sorted(widths, key=lambda at: -widths[at])}


@dataclass(frozen=True)
class CacheGroups:
    """A group is layers with one spec. It has a block table, and each of its pages holds them all.

    Groups have room for equally many layers, so any page can serve any group, and the pool needs
    no split between long contexts and short ones. The widest window comes first.
    """

    windows: tuple[int | None, ...] = (None,)  # By group.
    of_layer: tuple[int, ...] = ()  # Each layer's group. Empty if there is only one.

    @classmethod
    def of(cls, specs: Sequence[CacheSpec]) -> "CacheGroups":
        """Takes the size that wastes the least room, and of those the largest. The widest window's
        waste counts twice, as its pages are most of a long context's."""
        kinds = sorted(dict.fromkeys(specs), key=lambda spec: -(spec.window or math.inf))
        counts = [specs.count(kind) for kind in kinds]

        def group_count(size: int) -> int:
            return sum(-(-count // size) for count in counts)

        sizes = range(max(counts), 0, -1)
        sizes_that_fit = [n for n in sizes if group_count(n) <= max(_MOST_GROUPS, len(kinds))]
        size = min(sizes_that_fit, key=lambda n: n * group_count(n) * n * -(-counts[0] // n))
        keys = [
            (kinds.index(spec), specs[:at].count(spec) // size) for at, spec in enumerate(specs)
        ]
        groups = sorted(set(keys))
        return cls(tuple(kinds[kind].window for kind, _ in groups), tuple(map(groups.index, keys)))

    def __len__(self) -> int:
        return len(self.windows)

    def places(self, layers: int) -> list[tuple[int, int]]:
        """Each layer's group, and its index within a page of that group."""
        groups = self.of_layer or (0,) * layers
        return [(group, groups[:at].count(group)) for at, group in enumerate(groups)]

    def least_pages(self, length: int, page_size: int) -> list[int]:
        """By group, the pages with which a sequence of this length can finish. A window may lie
        across two more pages than it fills, and the page before it is kept too."""
        tiles = -(-length // page_size)
        return [tiles if n is None else min(tiles, n // page_size + 3) for n in self.windows]
