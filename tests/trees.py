"""Sequences that begin alike, as a trainer's batch has them."""

import numpy as np

from tests.tiny import VOCAB


def random_tree(seed, count, longest, vocab=VOCAB):
    """Each goes on from a part of an earlier one, cut anywhere or near a page's end. So some are
    equal, some lie within others, and some share nothing."""
    rng, sequences = np.random.default_rng(seed), []
    for _ in range(count):
        parent = sequences[rng.integers(len(sequences))] if sequences else []
        cut = rng.choice([0, len(parent), 63, 64, 65, *rng.integers(len(parent) + 1, size=4)])
        added = rng.choice([0, 1, *rng.integers(longest, size=3)]) if parent else longest // 2
        tokens = parent[:cut] + rng.integers(vocab, size=added).tolist()
        sequences.append(tokens[:longest] or [0])
    return sequences
