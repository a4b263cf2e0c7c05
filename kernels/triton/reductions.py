"""A sum whose order does not depend on how a tensor lies in the threads."""

import triton
import triton.language as tl


@triton.jit
def pairwise_sum(terms: tl.tensor) -> tl.tensor:
    """Of each row: neighbours first, then neighbouring pairs, and so on."""
    if terms.shape[1] <= 2:
        sums = tl.sum(terms, 1)
    else:
        sums = pairwise_sum(tl.sum(terms.reshape(terms.shape[0], terms.shape[1] // 2, 2), 2))
    return sums
