"""Checks that time and host memory grow in proportion to the number of requests."""

import gc
import time
import tracemalloc

import numpy as np

from rollout.benchmarks.systems import System
from rollout.benchmarks.workloads import Generation

_REQUESTS = (1024, 10_240)
_PROMPT_TOKENS, _OUTPUT_TOKENS = 32, 16


def measure(system: System, vocab: int) -> dict[str, dict[str, float]]:
    """Memory is the peak of Python's and NumPy's allocations, in a second run that is not timed."""
    rng = np.random.default_rng(0)

    def work(requests: int) -> Generation:
        prompts = rng.integers(vocab, size=(requests, _PROMPT_TOKENS)).tolist()
        return Generation(prompts, [_OUTPUT_TOKENS] * requests)

    system.generate(work(_REQUESTS[0]))
    results = {}
    for requests in _REQUESTS:
        timed, traced = work(requests), work(requests)
        gc.collect()  # So that no run pays for the garbage of the one before.
        start = time.perf_counter()
        system.generate(timed)
        seconds = time.perf_counter() - start
        tracemalloc.start()
        system.generate(traced)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        results[str(requests)] = {"seconds": seconds, "host_mib": peak / 2**20}
    return results
